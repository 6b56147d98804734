//! What a task exercises, so that a pass covers only what was compared.

use std::collections::BTreeSet;
use std::fmt;

use crynux_protocol::job::{Job, Sampling, SamplingFilters};
use serde::{Deserialize, Serialize};

use crate::crynux::task::{LlmResult, LlmTask, Message, Quantization, image_formats};
use crate::imagegen::{ImageRequest, PreparedImageTask};
use crate::text::prompt::Json;

/// From about here, attention and matmuls use other kernels.
pub(super) const LONG_PROMPT_TOKENS: usize = 512;
/// So few steps say little about decoding, and cover only answers that are as short.
const SHORT_ANSWER_TOKENS: usize = 16;
/// Past this, a vision tower's matmuls may use other kernels.
const SMALL_PIXELS: usize = 512 * 512;
/// Another class, so that a pass on a page of text does not stand for a book.
const VERY_LONG_PROMPT_TOKENS: usize = 4096;
/// A temperature or a probability mass below this leaves the draw little to decide.
const NARROW: f64 = 0.3;
const STOP_STRING_MET: &str = "ending at a stop string";
const LONG_ANSWER: &str = "long answer";
/// Rounding adds up over a schedule, so each scheduler must be compared past each of these.
const STEP_CLASSES: [usize; 3] = [10, 25, 50];
/// With a side that is no multiple of this, a UNet's up blocks are given explicit output sizes.
const UNET_SIDE_MULTIPLE: usize = 64;

/// Features are kept by name, so that builds that know different ones can share a records file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(BTreeSet<String>);

impl Features {
    /// `job` is the task's own, in which the model's defaults are merged.
    pub fn of(task: &LlmTask, job: &Job) -> Self {
        // Destructured in full, so that no new way to choose tokens can pass for one that was
        // compared. The rules come from the model's files, which are among the conditions.
        let Job {
            prompt,
            images,
            uses_long_rope,
            rows,
            sampling:
                Sampling { repetition_penalty, offsets, rules: _, is_masked, draw, beams, on_host },
            max_new_tokens,
            seed: _,
            eos_tokens: _,
            pad_token: _,
            digest: _,
            keep_logits: _,
            keep_draft_logits: _,
            logprobs: _,
        } = job;
        let SamplingFilters { temperature, top_k, top_p, min_p, typical_p } =
            draw.unwrap_or_default();
        let pictures = images.iter().flat_map(|images| &images.pictures);
        let masses = [temperature, top_p, typical_p, min_p.map(|share| 1.0 - share)];
        let is_narrow = top_k == Some(1) || masses.into_iter().flatten().any(|it| it < NARROW);
        let method = match (beams, draw) {
            (None, None) => "greedy",
            (None, Some(_)) if is_narrow => "nearly greedy sampling",
            (None, Some(_)) => "sampling",
            (Some(_), None) => "beams",
            (Some(_), Some(_)) => "sampled beams",
        };
        let mut stop_strings = task.generation_config.stop_strings.iter().flatten();
        let features = [
            (method, true),
            ("several sequences", beams.map_or(*rows, |beams| beams.answers) > 1),
            ("temperature", temperature.is_some()),
            ("top_k", top_k.is_some()),
            ("top_p", top_p.is_some()),
            ("min_p", min_p.is_some()),
            ("typical_p", typical_p.is_some()),
            ("repetition_penalty", repetition_penalty.is_some()),
            ("logit offsets", *offsets != Default::default()),
            ("grammar", *is_masked),
            ("stop_strings", task.generation_config.stop_strings.is_some()),
            (STOP_STRING_MET, stop_strings.any(|string| !string.is_empty())),
            ("long prompt", prompt.len() >= LONG_PROMPT_TOKENS),
            ("very long prompt", prompt.len() >= VERY_LONG_PROMPT_TOKENS),
            (LONG_ANSWER, *max_new_tokens > SHORT_ANSWER_TOKENS),
            ("tools", task.tools.as_ref().is_some_and(|tools| !tools.is_empty())),
            ("tool calls", task.messages.iter().any(is_tool_use)),
            ("images", images.is_some()),
            ("images in several rows", images.is_some() && *rows > 1),
            ("large images", pictures.map(|it| it.height * it.width).sum::<usize>() > SMALL_PIXELS),
            ("long rotation", *uses_long_rope),
        ];
        let used = features.into_iter().filter_map(|(name, is_used)| is_used.then_some(name));
        let mut names = BTreeSet::from_iter(used.map(String::from));
        // Each argument can open another branch of the template, and a switch opens one for each
        // value. Other values are not named, since they may be private.
        names.extend(task.template_args.iter().map(|(name, value)| match value {
            Json::Bool(value) => format!("template_args.{name}={value}"),
            Json::Null => format!("template_args.{name}=null"),
            _ => format!("template_args.{name}"),
        }));
        names.extend(task.tool_choice.map(|choice| format!("tool_choice {choice}")));
        // The other settings of bitsandbytes are among the conditions.
        if let Some(Quantization::FourBit { storage: Some(storage), .. }) = task.quantization {
            names.insert(format!("4-bit weights stored as {storage}"));
        }
        // Each has a decoder of its own, on both sides.
        names.extend(image_formats(task).into_iter().map(|name| format!("{name} images")));
        // The host has kernels and a random number generator of its own.
        names.extend(on_host.then(|| format!("{method} on the host")));
        Self(names)
    }

    /// The features of an image task, whose UNet, VAE and LoRA are among the conditions.
    pub fn of_images(
        request: &ImageRequest,
        PreparedImageTask { job, model }: &PreparedImageTask,
    ) -> Self {
        let (scheduler, plan) = (request.scheduler.class_name(), model.plan());
        let chunks =
            || job.prompt.encoders.iter().chain(job.negative.iter().flat_map(|it| &it.encoders));
        let is_weighted = |factors: &[f32]| factors.iter().any(|&factor| factor != 1.0);
        let mut terms = chunks().flatten().flatten();
        let features = [
            ("split pipeline", plan.world_size() > 1 && !plan.is_data_parallel()),
            ("several images", job.images > 1),
            (
                "odd size",
                [job.width, job.height].iter().any(|it| !it.is_multiple_of(UNET_SIDE_MULTIPLE)),
            ),
            ("safety checker", job.checks_safety),
            ("long prompt", chunks().any(|chunks| chunks.len() > 1)),
            ("weighted prompt", terms.any(|term| is_weighted(&term.factors))),
        ];
        let used = features.into_iter().filter_map(|(name, is_used)| is_used.then_some(name));
        let guidance = if job.negative.is_some() { "with" } else { "without" };
        // Another size gets other kernels.
        let pixels = (job.width * job.height).next_power_of_two().max(SMALL_PIXELS);
        let mut names = BTreeSet::from_iter(used.map(String::from));
        names
            .extend([format!("{scheduler} {guidance} guidance"), format!("up to {pixels} pixels")]);
        let classes = STEP_CLASSES.into_iter().filter(|&steps| request.steps > steps);
        names.extend(classes.map(|steps| format!("{scheduler} past {steps} steps")));
        names.extend(
            request.scheduler.args.iter().map(|(name, it)| format!("{scheduler}.{name}={it}")),
        );
        Self(names)
    }

    /// The features that a task really exercised, given how many tokens it generated.
    pub fn after(mut self, new_tokens: usize) -> Self {
        if new_tokens <= SHORT_ANSWER_TOKENS {
            self.0.remove(LONG_ANSWER);
        }
        self
    }

    /// The features that a task really exercised, given how its answer ended.
    pub fn ending_in(mut self, result: &LlmResult) -> Self {
        if !result.met_stop_string {
            self.0.remove(STOP_STRING_MET);
        }
        self.0.extend(result.ended_on_other_eos.then(|| "ending at another EOS token".into()));
        self
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.0.extend(other.0.iter().cloned());
    }

    pub(super) fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }
}

impl<'a> FromIterator<&'a str> for Features {
    fn from_iter<T: IntoIterator<Item = &'a str>>(names: T) -> Self {
        Self(names.into_iter().map(String::from).collect())
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.names().collect::<Vec<_>>().join(", "))
    }
}

fn is_tool_use(message: &Message) -> bool {
    message.role == Some("tool") || matches!(message.tool_calls, Some(Some(_)))
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pass_does_not_reach_past_what_its_tasks_could_show() {
        let features = |thinking: bool, draw: SamplingFilters, prompt_tokens| {
            let task =
                json!({"model": "a/b", "messages": [], "template_args": {"think": thinking}});
            let mut job = Job::greedy(vec![1; prompt_tokens], 1);
            job.sampling.draw = Some(draw);
            Features::of(&LlmTask::parse(&task.to_string()).unwrap(), &job)
        };
        let broad =
            SamplingFilters { top_k: Some(20), temperature: Some(0.7), ..Default::default() };
        for narrow in [
            SamplingFilters { top_k: Some(1), ..broad },
            SamplingFilters { temperature: Some(0.01), ..broad },
            SamplingFilters { min_p: Some(0.9), ..broad },
        ] {
            let uncovered = features(true, broad, 5000).without(&features(false, narrow, 600));
            assert_eq!(
                uncovered.to_string(),
                "sampling, template_args.think=true, very long prompt"
            );
        }
    }

    #[test]
    fn a_pass_on_one_image_format_does_not_cover_another() {
        let features = |base64: String| {
            let content = json!([{"type": "image", "base64": base64}]);
            let task = json!({"model": "a/b", "messages": [{"role": "user", "content": content}]});
            Features::of(&LlmTask::parse(&task.to_string()).unwrap(), &Job::greedy(vec![1], 1))
        };
        let mut file = Vec::new();
        let pixel = gif::Frame::from_indexed_pixels(1, 1, [0], None);
        gif::Encoder::new(&mut file, 1, 1, &[0; 6]).unwrap().write_frame(&pixel).unwrap();
        let png = features(super::super::cases::test_image(1, 1));
        assert_eq!(features(BASE64_STANDARD.encode(file)).without(&png).to_string(), "GIF images");
    }
}
