//! Pixels go only to the ranks that have a vision tower.

use crynux_protocol::images::{Picture, VisionInput};
use crynux_protocol::job::Job;
use crynux_protocol::message::Command;
use crynux_protocol::plan::Mode;
use crynux_protocol::step::{Step, Work};

use super::simulation::Simulation;
use crate::ranks::supervisor::Action;

/// The width and the number of bytes of the picture that each rank is sent.
fn received(mode: Mode) -> Vec<(usize, usize)> {
    let pictures = vec![Picture { height: 1, width: 2, rgb: vec![7; 6] }];
    let images = VisionInput { pictures, levels: Default::default(), positions: None };
    let job = Job { images: Some(images), ..Job::greedy(vec![0], 1) }.into();
    let mut sim = Simulation::serving(mode);
    let actions = sim.supervisor.step(Work::Prefill { task: 9, job }, sim.now);
    let pictures = actions.into_iter().filter_map(|action| match action {
        Action::Send {
            command: Command::Step { step: Step { work: Work::Prefill { job, .. }, .. }, .. },
            ..
        } => job.images.clone()?.pictures.pop(),
        _ => None,
    });
    pictures.map(|picture| (picture.width, picture.rgb.len())).collect()
}

#[test]
fn later_stages_get_no_pixels() {
    assert_eq!(received(Mode::DeviceMap), [(2, 6), (2, 0), (2, 0)]);
    assert_eq!(received(Mode::TensorParallel), [(2, 6); 3]);
}
