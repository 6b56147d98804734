//! The scheduler of image tasks. They run one at a time, since one fills a card.
//!
//! An image depends on its index alone, so after a fault only the unfinished round starts over.

use std::collections::VecDeque;
use std::ops::Range;

use crynux_protocol::diffusion::{Image, ImageJob, ImageOutput, ImageWork};
use crynux_protocol::plan::Plan;
use crynux_protocol::step::{TaskId, TaskOutput, Work};

use super::{Order, Schedule, Update};
use crate::engine::EngineError;
use crate::ranks::supervisor::{Blame, Deployment, SELF_TEST};

/// With a second stroke queued behind the first, the card never waits for the launcher.
const STROKES_AHEAD: usize = 2;
/// A multiple of every VAE's scale.
const SELF_TEST_SIDE: usize = 64;

pub struct ImageScheduler {
    unet: Range<usize>,
    /// How many images a round has.
    copies: usize,
    /// How many strokes may be in flight.
    depth: usize,
    /// The first is the one that runs.
    tasks: VecDeque<ImageTaskState>,
    releases: VecDeque<TaskId>,
    in_flight: VecDeque<Option<(TaskId, Place)>>,
    updates: Vec<(TaskId, Update)>,
    /// The latest job under which a rank went down. A self-test is cut from it.
    suspect: Option<ImageJob>,
}

pub struct ImageTaskState {
    pub id: TaskId,
    job: ImageJob,
    images: Vec<Image>,
    /// The next stroke to send. `None` before the ranks have been given the task.
    next: Option<Place>,
    latents: Option<Vec<u8>>,
    /// The most strides that the client has heard of.
    reported: usize,
    has_crashed: bool,
}

/// In a round, the stroke after the last stride is the finish.
#[derive(Clone, Copy)]
struct Place {
    first: usize,
    stride: usize,
}

impl ImageScheduler {
    pub fn new(unet: Range<usize>, plan: &Plan) -> Self {
        let (tasks, releases, in_flight, updates, suspect) = Default::default();
        let mut easel =
            Self { unet, copies: 1, depth: 1, tasks, releases, in_flight, updates, suspect };
        easel.fit(plan);
        easel
    }

    fn fit(&mut self, plan: &Plan) {
        let is_whole =
            |units: &Range<usize>| units.start <= self.unet.start && self.unet.end <= units.end;
        self.copies = if plan.is_data_parallel() { plan.world_size() } else { 1 };
        // A split UNet's latents come back through the launcher.
        self.depth =
            if plan.ranks.iter().any(|rank| is_whole(&rank.layers)) { STROKES_AHEAD } else { 1 };
    }

    fn end(&mut self, id: TaskId, update: Update) {
        self.updates.push((id, update));
        self.cancel(id);
    }
}

impl ImageTaskState {
    pub fn new(id: TaskId, job: ImageJob) -> Self {
        let (images, next, latents, reported, has_crashed) = Default::default();
        Self { id, job, images, next, latents, reported, has_crashed }
    }

    fn next_stroke(&mut self, copies: usize) -> Option<(ImageWork, Option<Place>)> {
        let Some(place @ Place { first, stride }) = self.next else {
            self.next = Some(Place { first: self.images.len(), stride: 0 });
            return Some((ImageWork::Begin(Box::new(self.job.clone())), None));
        };
        if first >= self.job.images {
            return None;
        }
        let latents = self.latents.take();
        let (work, next) = match stride < self.job.steps.len() {
            true => (
                ImageWork::Denoise { first, step: stride, latents },
                Place { first, stride: stride + 1 },
            ),
            false => (ImageWork::Finish { first }, Place { first: first + copies, stride: 0 }),
        };
        self.next = Some(next);
        Some((work, Some(place)))
    }

    /// Takes in a stroke's answers, and returns how many strides are now done.
    fn advance(
        &mut self,
        Place { first, stride }: Place,
        copies: usize,
        answers: impl Iterator<Item = ImageOutput>,
    ) -> Result<usize, EngineError> {
        let (round, strides) = (copies.min(self.job.images - first), self.job.steps.len());
        let mut images = Vec::new();
        for painted in answers {
            match painted {
                ImageOutput::Latents(latents) => self.latents = Some(latents),
                ImageOutput::Image(image) => images.push(image),
                ImageOutput::NotFinite => return Err(EngineError::ImageNotFinite),
            }
        }
        images.sort_by_key(|image| image.index);
        let due = first..first + if stride == strides { round } else { 0 };
        let is_whole = |image: &Image| image.rgb.len() == 3 * self.job.width * self.job.height;
        if !images.iter().map(|image| image.index).eq(due) || !images.iter().all(is_whole) {
            return Err(EngineError::Refused("the ranks gave other images than were due".into()));
        }
        self.images.extend(images);
        Ok(first * strides + round * strides.min(stride + 1))
    }
}

impl Schedule for ImageScheduler {
    fn replan(&mut self, deployment: &Deployment) {
        self.fit(&deployment.plan);
    }

    fn take(&mut self, order: Order) {
        let Order::Images(task) = order else { unreachable!("a pipeline is given only images") };
        self.tasks.push_back(*task);
    }

    fn tasks(&self) -> usize {
        self.tasks.len()
    }

    fn has_room(&self) -> bool {
        self.tasks.is_empty()
    }

    fn cancel(&mut self, id: TaskId) {
        let index = self.tasks.iter().position(|task| task.id == id);
        if index.and_then(|index| self.tasks.remove(index)).is_some_and(|task| task.next.is_some())
        {
            self.releases.push_back(id);
        }
    }

    fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.releases.is_empty() && self.in_flight.is_empty()
    }

    fn take_updates(&mut self) -> Vec<(TaskId, Update)> {
        std::mem::take(&mut self.updates)
    }

    fn next_work(&mut self) -> Option<Work> {
        if let Some(id) = self.releases.pop_front() {
            self.in_flight.push_back(None);
            return Some(Work::Release(id));
        }
        let task = self.tasks.front_mut().filter(|_| self.in_flight.len() < self.depth)?;
        let (work, place) = task.next_stroke(self.copies)?;
        self.in_flight.push_back(place.map(|place| (task.id, place)));
        Some(Work::Image { task: task.id, work })
    }

    fn stepped(&mut self, sampled: Vec<TaskOutput>) {
        let Some((id, place)) = self.in_flight.pop_front().flatten() else { return };
        let Some(task) = self.tasks.front_mut().filter(|task| task.id == id) else { return };
        match task.advance(place, self.copies, sampled.into_iter().filter_map(|it| it.image)) {
            Err(error) => self.end(id, Update::Failed(error)),
            Ok(_) if task.images.len() == task.job.images => {
                let images = std::mem::take(&mut task.images);
                self.end(id, Update::ImageOutput(images));
            }
            Ok(strides) if strides > task.reported => {
                task.reported = strides;
                self.updates.push((id, Update::Denoised(strides)));
            }
            Ok(_) => {}
        }
    }

    fn interrupted(&mut self) {
        self.tasks.iter_mut().for_each(|task| (task.next, task.latents) = (None, None));
        self.releases.clear();
        self.in_flight.clear();
    }

    fn blame(&mut self, tasks: &[TaskId], blame: Blame, cause: &str) {
        let Some(task) = self.tasks.front_mut().filter(|task| tasks.contains(&task.id)) else {
            return;
        };
        self.suspect = Some(task.job.clone());
        let error = match blame {
            Blame::Crash if task.id == SELF_TEST => return,
            Blame::OutOfMemory => EngineError::OutOfMemory(cause.into()),
            Blame::Crash if task.has_crashed => EngineError::Poisoned(cause.into()),
            Blame::Crash => return task.has_crashed = true,
        };
        let id = task.id;
        self.end(id, Update::Failed(error));
    }

    fn queue_self_test(&mut self) {
        let Some(mut job) = self.suspect.take() else { return };
        (job.width, job.height, job.images) = (SELF_TEST_SIDE, SELF_TEST_SIDE, 1);
        job.steps.truncate(1);
        for prompt in [&mut job.prompt].into_iter().chain(&mut job.negative) {
            prompt.encoders.iter_mut().for_each(|chunks| chunks.truncate(1));
        }
        // The suspect has just left, so no task has begun.
        self.tasks.push_front(ImageTaskState::new(SELF_TEST, job));
    }

    fn take_back(&mut self) -> Vec<Order> {
        self.interrupted();
        self.tasks.retain(|task| task.id != SELF_TEST);
        self.tasks.drain(..).map(|task| Order::Images(task.into())).collect()
    }
}

#[cfg(test)]
mod tests {
    use crynux_protocol::diffusion::{Conditioning, DenoiseStep};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn job(images: usize, strides: usize) -> ImageJob {
        let stride = DenoiseStep {
            timestep: 0.0,
            input_scale: 1.0,
            estimate: [0.0; 2],
            limit: None,
            kept: 1.0,
            from_estimates: Vec::new(),
            noise: None,
        };
        ImageJob {
            width: 1,
            height: 1,
            images,
            seed: 0,
            prompt: Conditioning { encoders: Vec::new(), pooled: None },
            negative: None,
            guidance: 1.0,
            initial_sigma: 1.0,
            steps: vec![stride; strides],
            checks_safety: false,
        }
    }

    /// Ranks whose image counts the strides that it has taken.
    #[derive(Default)]
    struct Ranks {
        job: Option<ImageJob>,
        taken: u8,
    }

    impl Ranks {
        fn run(&mut self, work: Work, copies: usize) -> Vec<TaskOutput> {
            let mut painted = Vec::new();
            match work {
                Work::Image { work: ImageWork::Begin(job), .. } => {
                    assert!(self.job.replace(*job).is_none())
                }
                Work::Image { work: ImageWork::Denoise { step: stride, .. }, .. } => {
                    self.taken = if stride == 0 { 1 } else { self.taken + 1 };
                }
                Work::Image { work: ImageWork::Finish { first }, .. } => {
                    let indices = first..self.job.as_ref().unwrap().images.min(first + copies);
                    let rgb = vec![self.taken; 3];
                    let image = |index| Image {
                        index,
                        rgb: rgb.clone(),
                        safety: crynux_protocol::diffusion::Safety::Clear,
                        latents: vec![],
                    };
                    painted.extend(indices.rev().map(image).map(ImageOutput::Image));
                }
                _ => assert!(self.job.take().is_some()),
            }
            painted
                .into_iter()
                .map(|it| TaskOutput { image: Some(it), ..Default::default() })
                .collect()
        }
    }

    #[test]
    fn every_image_is_finished_once_whenever_the_group_changes() {
        let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
        let faults = prop::collection::btree_map(0..60usize, 1..4usize, 0..5);
        proptest!(config, |(images in 1..8usize, strides in 1..4usize, faults in faults)| {
            let (tasks, releases, in_flight, updates) = Default::default();
            let mut easel = ImageScheduler { unet: 0..1, copies: 3, depth: 2, tasks, releases, in_flight, updates, suspect: None };
            (0..2).for_each(|id| easel.take(Order::Images(ImageTaskState::new(id, job(images, strides)).into())));
            let (mut ranks, mut sent, mut turn) = (Ranks::default(), VecDeque::new(), 0);
            while !easel.is_idle() {
                sent.extend(std::iter::from_fn(|| easel.next_work()));
                match faults.get(&turn) {
                    Some(&copies) => {
                        easel.interrupted();
                        (ranks, sent, easel.copies) = (Ranks::default(), VecDeque::new(), copies);
                    }
                    None => easel.stepped(ranks.run(sent.pop_front().unwrap(), easel.copies)),
                }
                turn += 1;
            }
            prop_assert!(ranks.job.is_none());
            let updates = easel.take_updates();
            for id in 0..2 {
                let own: Vec<_> = updates.iter().filter(|(task, _)| *task == id).map(|(_, it)| it).collect();
                let [.., Update::Denoised(total), Update::ImageOutput(done)] = own[..] else { panic!("{own:?}") };
                prop_assert_eq!(*total, images * strides);
                prop_assert!(done.iter().map(|image| image.index).eq(0..images));
                prop_assert!(done.iter().all(|image| image.rgb[0] as usize == strides));
            }
        });
    }
}
