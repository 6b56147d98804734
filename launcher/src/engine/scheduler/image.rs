//! The scheduler of image tasks. They run one at a time, since one fills a card.
//!
//! An image depends only on its index, so after a fault only the unfinished round is repeated.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use crynux_protocol::diffusion::{Image, ImageJob, ImageOutput, ImageWork};
use crynux_protocol::plan::Plan;
use crynux_protocol::step::{TaskId, TaskOutput, Work};

use super::{Scheduler, TaskState, TaskUpdate};
use crate::engine::EngineError;
use crate::ranks::supervisor::{Deployment, SELF_TEST, TaskFault};

/// With a second step queued behind the first, the card never waits for the launcher.
const MAX_STEPS_IN_FLIGHT: usize = 2;
/// A multiple of every VAE's scale.
const SELF_TEST_SIDE: usize = 64;

pub struct ImageScheduler {
    /// The UNet's range among the pipeline's units.
    unet: Range<usize>,
    /// The number of ranks in a data-parallel plan, and otherwise 1.
    images_per_round: usize,
    max_steps_in_flight: usize,
    /// Only the first task runs.
    tasks: VecDeque<ImageTaskState>,
    releases: VecDeque<TaskId>,
    in_flight: VecDeque<Option<(TaskId, Cursor)>>,
    updates: Vec<(TaskId, TaskUpdate)>,
    /// The latest job during which a rank failed. The self-test is a smaller copy of it.
    last_faulted_job: Option<ImageJob>,
}

pub struct ImageTaskState {
    pub id: TaskId,
    job: ImageJob,
    images: Vec<Image>,
    /// The next step to send. `None` until the ranks have been given the task.
    next: Option<Cursor>,
    latents: Option<Vec<u8>>,
    /// The highest count of denoising steps that has been reported. A replay does not lower it.
    reported_steps: usize,
    has_crashed: bool,
}

/// A position in a task: a round, by its first image, and a denoising step. The step after the last
/// one is the VAE decode.
#[derive(Clone, Copy)]
struct Cursor {
    first: usize,
    step: usize,
}

impl ImageScheduler {
    pub fn new(unet: Range<usize>, plan: &Plan) -> Self {
        let (tasks, releases, in_flight, updates, last_faulted_job) = Default::default();
        let mut scheduler = Self {
            unet,
            images_per_round: 1,
            max_steps_in_flight: 1,
            tasks,
            releases,
            in_flight,
            updates,
            last_faulted_job,
        };
        scheduler.apply_plan(plan);
        scheduler
    }

    fn apply_plan(&mut self, plan: &Plan) {
        let has_whole_unet =
            |units: &Range<usize>| units.start <= self.unet.start && self.unet.end <= units.end;
        self.images_per_round = if plan.is_data_parallel() { plan.world_size() } else { 1 };
        // A split UNet's latents come back through the launcher.
        self.max_steps_in_flight = if plan.ranks.iter().any(|rank| has_whole_unet(&rank.layers)) {
            MAX_STEPS_IN_FLIGHT
        } else {
            1
        };
    }

    fn end(&mut self, id: TaskId, update: TaskUpdate) {
        self.updates.push((id, update));
        self.cancel(id);
    }
}

impl ImageTaskState {
    pub fn new(id: TaskId, job: ImageJob) -> Self {
        let (images, next, latents, reported_steps, has_crashed) = Default::default();
        Self { id, job, images, next, latents, reported_steps, has_crashed }
    }

    fn next_work(&mut self, images_per_round: usize) -> Option<(ImageWork, Option<Cursor>)> {
        let Some(cursor @ Cursor { first, step }) = self.next else {
            self.next = Some(Cursor { first: self.images.len(), step: 0 });
            return Some((ImageWork::Begin(Box::new(self.job.clone())), None));
        };
        if first >= self.job.images {
            return None;
        }
        let latents = self.latents.take();
        let (work, next) = match step < self.job.steps.len() {
            true => (ImageWork::Denoise { first, step, latents }, Cursor { first, step: step + 1 }),
            false => {
                (ImageWork::Finish { first }, Cursor { first: first + images_per_round, step: 0 })
            }
        };
        self.next = Some(next);
        Some((work, Some(cursor)))
    }

    /// Records a step's outputs, and returns how many denoising steps are done over all images.
    fn on_outputs(
        &mut self,
        Cursor { first, step }: Cursor,
        images_per_round: usize,
        outputs: impl Iterator<Item = ImageOutput>,
    ) -> Result<usize, EngineError> {
        let (round, steps) = (images_per_round.min(self.job.images - first), self.job.steps.len());
        let mut images = Vec::new();
        for output in outputs {
            match output {
                ImageOutput::Latents(latents) => self.latents = Some(latents),
                ImageOutput::Image(image) => images.push(image),
                ImageOutput::NotFinite => return Err(EngineError::ImageNotFinite),
            }
        }
        images.sort_by_key(|image| image.index);
        let expected = first..first + if step == steps { round } else { 0 };
        let has_all_pixels =
            |image: &Image| image.rgb.len() == 3 * self.job.width * self.job.height;
        if !images.iter().map(|image| image.index).eq(expected)
            || !images.iter().all(has_all_pixels)
        {
            return Err(EngineError::Refused(
                "the ranks returned different images than were requested".into(),
            ));
        }
        self.images.extend(images);
        Ok(first * steps + round * steps.min(step + 1))
    }
}

impl Scheduler for ImageScheduler {
    fn replan(&mut self, deployment: &Deployment) {
        self.apply_plan(&deployment.plan);
    }

    fn add_task(&mut self, task: TaskState) {
        let TaskState::Image(task) = task else { unreachable!("a pipeline is given only images") };
        self.tasks.push_back(*task);
    }

    fn task_count(&self) -> usize {
        self.tasks.len()
    }

    fn has_capacity(&self) -> bool {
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

    fn take_updates(&mut self) -> Vec<(TaskId, TaskUpdate)> {
        std::mem::take(&mut self.updates)
    }

    fn schedule(&mut self, _: Instant) -> Option<Work> {
        if let Some(id) = self.releases.pop_front() {
            self.in_flight.push_back(None);
            return Some(Work::Release(id));
        }
        let task =
            self.tasks.front_mut().filter(|_| self.in_flight.len() < self.max_steps_in_flight)?;
        let (work, cursor) = task.next_work(self.images_per_round)?;
        self.in_flight.push_back(cursor.map(|cursor| (task.id, cursor)));
        Some(Work::Image { task: task.id, work })
    }

    fn on_step_finished(&mut self, outputs: Vec<TaskOutput>, _: Instant) {
        let Some((id, cursor)) = self.in_flight.pop_front().flatten() else { return };
        let Some(task) = self.tasks.front_mut().filter(|task| task.id == id) else { return };
        let outputs = outputs.into_iter().filter_map(|it| it.image);
        match task.on_outputs(cursor, self.images_per_round, outputs) {
            Err(error) => self.end(id, TaskUpdate::Failed(error)),
            Ok(_) if task.images.len() == task.job.images => {
                let images = std::mem::take(&mut task.images);
                self.end(id, TaskUpdate::Images(images));
            }
            Ok(steps) if steps > task.reported_steps => {
                task.reported_steps = steps;
                self.updates.push((id, TaskUpdate::Denoised(steps)));
            }
            Ok(_) => {}
        }
    }

    fn on_interrupted(&mut self) {
        self.tasks.iter_mut().for_each(|task| (task.next, task.latents) = (None, None));
        self.releases.clear();
        self.in_flight.clear();
    }

    fn on_task_fault(&mut self, tasks: &[TaskId], fault: TaskFault, cause: &str) {
        let Some(task) = self.tasks.front_mut().filter(|task| tasks.contains(&task.id)) else {
            return;
        };
        self.last_faulted_job = Some(task.job.clone());
        let error = match fault {
            TaskFault::Crash if task.id == SELF_TEST => return,
            TaskFault::OutOfMemory => EngineError::OutOfMemory(cause.into()),
            TaskFault::Crash if task.has_crashed => EngineError::RepeatedCrash(cause.into()),
            TaskFault::Crash => return task.has_crashed = true,
        };
        let id = task.id;
        self.end(id, TaskUpdate::Failed(error));
    }

    fn queue_self_test(&mut self) {
        let Some(mut job) = self.last_faulted_job.take() else { return };
        (job.width, job.height, job.images) = (SELF_TEST_SIDE, SELF_TEST_SIDE, 1);
        job.steps.truncate(1);
        for prompt in [&mut job.prompt].into_iter().chain(&mut job.negative) {
            prompt.encoders.iter_mut().for_each(|chunks| chunks.truncate(1));
        }
        // The suspected task has just ended, so no other task has begun.
        self.tasks.push_front(ImageTaskState::new(SELF_TEST, job));
    }

    fn drain_tasks(&mut self) -> Vec<TaskState> {
        self.on_interrupted();
        self.tasks.retain(|task| task.id != SELF_TEST);
        self.tasks.drain(..).map(|task| TaskState::Image(task.into())).collect()
    }
}

#[cfg(test)]
mod tests {
    use crynux_protocol::diffusion::{Conditioning, DenoiseStep};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn job(images: usize, steps: usize) -> ImageJob {
        let step = DenoiseStep {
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
            steps: vec![step; steps],
            checks_safety: false,
        }
    }

    /// Simulated ranks, whose pixels hold the number of denoising steps that were run.
    #[derive(Default)]
    struct Ranks {
        job: Option<ImageJob>,
        steps_run: u8,
    }

    impl Ranks {
        fn run(&mut self, work: Work, images_per_round: usize) -> Vec<TaskOutput> {
            let mut outputs = Vec::new();
            match work {
                Work::Image { work: ImageWork::Begin(job), .. } => {
                    assert!(self.job.replace(*job).is_none())
                }
                Work::Image { work: ImageWork::Denoise { step, .. }, .. } => {
                    self.steps_run = if step == 0 { 1 } else { self.steps_run + 1 };
                }
                Work::Image { work: ImageWork::Finish { first }, .. } => {
                    let indices =
                        first..self.job.as_ref().unwrap().images.min(first + images_per_round);
                    let rgb = vec![self.steps_run; 3];
                    let image = |index| Image {
                        index,
                        rgb: rgb.clone(),
                        safety: crynux_protocol::diffusion::Safety::Clear,
                        latents: vec![],
                    };
                    outputs.extend(indices.rev().map(image).map(ImageOutput::Image));
                }
                _ => assert!(self.job.take().is_some()),
            }
            outputs
                .into_iter()
                .map(|it| TaskOutput { image: Some(it), ..Default::default() })
                .collect()
        }
    }

    #[test]
    fn every_image_is_finished_once_whenever_the_group_changes() {
        let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
        let faults = prop::collection::btree_map(0..60usize, 1..4usize, 0..5);
        proptest!(config, |(images in 1..8usize, steps in 1..4usize, faults in faults)| {
            let (tasks, releases, in_flight, updates) = Default::default();
            let mut scheduler = ImageScheduler { unet: 0..1, images_per_round: 3, max_steps_in_flight: 2, tasks, releases, in_flight, updates, last_faulted_job: None };
            (0..2).for_each(|id| scheduler.add_task(TaskState::Image(ImageTaskState::new(id, job(images, steps)).into())));
            let (mut ranks, mut sent, mut turn) = (Ranks::default(), VecDeque::new(), 0);
            while !scheduler.is_idle() {
                sent.extend(std::iter::from_fn(|| scheduler.schedule(Instant::now())));
                match faults.get(&turn) {
                    Some(&images_per_round) => {
                        scheduler.on_interrupted();
                        (ranks, sent, scheduler.images_per_round) = (Ranks::default(), VecDeque::new(), images_per_round);
                    }
                    None => scheduler.on_step_finished(ranks.run(sent.pop_front().unwrap(), scheduler.images_per_round), Instant::now()),
                }
                turn += 1;
            }
            prop_assert!(ranks.job.is_none());
            let updates = scheduler.take_updates();
            for id in 0..2 {
                let own: Vec<_> = updates.iter().filter(|(task, _)| *task == id).map(|(_, it)| it).collect();
                let [.., TaskUpdate::Denoised(total), TaskUpdate::Images(done)] = own[..] else { panic!("{own:?}") };
                prop_assert_eq!(*total, images * steps);
                prop_assert!(done.iter().map(|image| image.index).eq(0..images));
                prop_assert!(done.iter().all(|image| image.rgb[0] as usize == steps));
            }
        });
    }
}
