//! The test cases that both we and the stock worker run.

use base64::prelude::{BASE64_STANDARD, Engine};
use crynux_protocol::description::DType;
use serde_json::{Value, json};

use super::features::LONG_PROMPT_TOKENS;
use crate::crynux::release::{Release, Schema, Stopping};
use crate::crynux::task::image_task::ImageTask;
use crate::crynux::task::{LlmTask, ModelKey, Quantization, StockLlm, TaskError};
use crate::imagegen::ImageRequest;

/// Enough steps for a difference in the last bit of a logit to have many chances to show.
const NEW_TOKENS: usize = 96;
const LONGEST_PROMPT_TOKENS: usize = 4 * LONG_PROMPT_TOKENS;
/// Room for the template and the question.
const SPARE_TOKENS: usize = 128;

pub enum TestCases {
    /// Tasks that cover every feature. No dtype is a task's `auto`, and a variant is for pipelines.
    BuiltIn {
        dtype: Option<DType>,
        variant: Option<String>,
        quantization: Option<Quantization>,
    },
    Given(Vec<TestCase>),
}

#[derive(Clone)]
pub struct TestCase {
    pub(super) name: String,
    /// What the stock worker is sent.
    pub(super) args: String,
    pub(super) task: ParsedTask,
}

#[derive(Clone)]
pub(super) enum ParsedTask {
    Text(Box<LlmTask>),
    Images(Box<ImageRequest>),
}

impl TestCase {
    /// Parses the task in `args`, and makes it name `model` whichever model it named.
    pub fn new(name: &str, args: &str, model: &str) -> Result<Self, TaskError> {
        let (task, named, key) = if ImageTask::detect(args) {
            let request = ImageTask::parse(args)?.request;
            (ParsedTask::Images(request.clone().into()), request.spec.base, "base_model")
        } else {
            let task = LlmTask::parse(args)?;
            (ParsedTask::Text(task.clone().into()), task.model, "model")
        };
        if named == model {
            return Ok(Self { name: name.into(), args: args.into(), task });
        }
        let mut fields: Value = serde_json::from_str(args).map_err(TaskError::execution)?;
        match &mut fields[key] {
            Value::Object(with_variant) => with_variant["name"] = model.into(),
            name => *name = model.into(),
        }
        Self::new(name, &fields.to_string(), model)
    }

    /// The task as a worker of `release` reads it, with a `version` if it needs one.
    pub(super) fn for_release(self, release: &'static Release) -> Result<Self, TaskError> {
        let Self { name, mut args, task: ParsedTask::Text(_) } = self else { return Ok(self) };
        if release.schema == Schema::Strict
            && let Ok(Value::Object(mut fields)) = serde_json::from_str(&args)
            && !fields.contains_key("version")
        {
            fields.insert("version".into(), release.version.into());
            args = Value::Object(fields).to_string();
        }
        let task = ParsedTask::Text(LlmTask::parse_for(release, &args, &mut drop)?.into());
        Ok(Self { name, args, task })
    }
}

pub(super) fn built_in(key: &ModelKey, llm: &StockLlm) -> Result<Vec<TestCase>, TaskError> {
    let &ModelKey { name: ref model, dtype, quantization, release, .. } = key;
    let ask = |prompt: &str| json!([{"role": "user", "content": prompt}]);
    let story = || ask("Tell a long story about a lighthouse keeper who collects clocks.");
    let greedy = || json!({"do_sample": false, "num_beams": 1});
    let sampled = |mut settings: Value| {
        (settings["do_sample"], settings["num_beams"]) = (true.into(), 1.into());
        settings
    };
    let beams = |do_sample| json!({"do_sample": do_sample, "num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 32});
    let filters = json!({"top_k": 0, "min_p": 0.02, "typical_p": 0.9, "repetition_penalty": 1.15});
    let penalised = json!({"do_sample": false, "num_beams": 1, "repetition_penalty": 1.3});
    let tasks = [
        ("model's defaults", json!({"messages": story()}), json!({})),
        (
            "greedy",
            json!({"messages": conversation(), "template_args": {"enable_thinking": true}}),
            greedy(),
        ),
        ("penalty", json!({"messages": story()}), penalised),
        (
            "sampled",
            json!({"messages": story()}),
            sampled(json!({"temperature": 1.1, "top_k": 80, "top_p": 0.97})),
        ),
        ("other filters", json!({"messages": story()}), sampled(filters)),
        (
            "three sequences",
            json!({"messages": ask("Name a few rivers, and say where each one ends.")}),
            sampled(json!({"num_return_sequences": 3, "max_new_tokens": 48})),
        ),
        ("beams", json!({"messages": story()}), beams(false)),
        ("sampled beams", json!({"messages": story()}), beams(true)),
        ("long prompt", json!({"messages": ask(&long_prompt(llm)?)}), greedy()),
        ("tools", tool_use(), greedy()),
        (
            "template arguments",
            json!({"messages": story(), "template_args": {"enable_thinking": false}}),
            greedy(),
        ),
    ];
    let has_vision = llm.base.model.description().vision.is_some();
    let images = has_vision.then(|| ("images", json!({"messages": two_images()}), greedy()));
    // The strings are met within a few words. The rows then end at different times, and are padded.
    let stopped = json!({"stop_strings": ["k", "w", "y", "."], "num_return_sequences": 2});
    let stopped = (release.stopping == Stopping::AnyEosOrString)
        .then(|| ("stop strings", json!({"messages": story()}), sampled(stopped)));
    let choices = ["auto", "none"].into_iter().filter(|_| release.schema == Schema::Strict);
    let choices = choices.map(|choice| {
        let mut task = tool_use();
        (task["tool_choice"], task["version"]) = (choice.into(), release.version.into());
        (if choice == "auto" { "tool_choice auto" } else { "tool_choice none" }, task, greedy())
    });
    let case = |(seed, (name, mut task, mut settings)): (u32, (&str, Value, Value))| {
        if settings["max_new_tokens"].is_null() {
            settings["max_new_tokens"] = NEW_TOKENS.into();
        }
        task["generation_config"] = settings;
        task["model"] = model.as_str().into();
        task["dtype"] = dtype.map_or("auto".into(), |dtype| dtype.to_string()).into();
        task["seed"] = seed.into();
        if let Some(quantization) = quantization {
            task["quantization_config"] = quantization.to_json();
            task["version"] = release.version.into();
        }
        TestCase::new(name, &task.to_string(), model)?.for_release(release)
    };
    (1..).zip(tasks.into_iter().chain(images).chain(stopped).chain(choices)).map(case).collect()
}

fn conversation() -> Value {
    json!([
        {"role": "user", "content": "I am planning a trip: Zürich, then 京都. 🚆"},
        {"role": "assistant", "content": "That sounds good.  What would you like to know?\n"},
        {"role": "user", "content": [
            {"type": "text", "text": "List ten things to pack, "},
            {"type": "text", "text": "each with a \"reason\"."},
        ]},
    ])
}

/// One is narrow enough to need few tiles, and neither has a size that any model leaves alone.
fn two_images() -> Value {
    let image = |width, height| json!({"type": "image", "base64": test_image(width, height)});
    json!([{"role": "user", "content": [
        image(333, 77),
        {"type": "text", "text": "Describe this picture, and then the next one."},
        image(45, 190),
    ]}])
}

/// A PNG of slopes and sharp edges, as base64.
pub(super) fn test_image(width: u32, height: u32) -> String {
    let colour = |at: u32| {
        let (x, y) = (at % width, at / width);
        [x * 255 / width, y * 255 / height, (x / 16 + y / 16) % 2 * 255].map(|level| level as u8)
    };
    let (rgb, mut file) = ((0..width * height).flat_map(colour).collect::<Vec<_>>(), Vec::new());
    let mut encoder = png::Encoder::new(&mut file, width, height);
    encoder.set_color(png::ColorType::Rgb);
    let written = encoder.write_header().and_then(|mut writer| writer.write_image_data(&rgb));
    written.expect("the pixels fill the picture");
    BASE64_STANDARD.encode(file)
}

fn tool_use() -> Value {
    let harbour = json!({"description": "Such as Tromsø", "type": "string"});
    let parameters =
        json!({"properties": {"harbour": harbour}, "required": ["harbour"], "type": "object"});
    let function =
        json!({"description": "The <next> high tide", "name": "tide", "parameters": parameters});
    let call = json!({"arguments": {"harbour": "Brest"}, "name": "tide"});
    json!({
        "tools": [{"function": function, "type": "function"}],
        "messages": [
            {"role": "system", "content": "You advise sailors."},
            {"role": "user", "content": "When can I leave Brest, and when can I enter Cork?"},
            {"role": "assistant", "content": "",
             "tool_calls": [{"function": call, "id": "call00001", "type": "function"}]},
            {"role": "tool", "content": "{\"time\": \"14:20\", \"metres\": 6.5}",
             "tool_call_id": "call00001"},
        ],
    })
}

/// A prompt as long as the model's context allows, within reason.
fn long_prompt(llm: &StockLlm) -> Result<String, TaskError> {
    let tokenizer = llm.tokenizer()?;
    let room = llm.base.model.plan().context.saturating_sub(NEW_TOKENS + SPARE_TOKENS);
    let (mut text, mut tokens) = (String::new(), 0);
    for day in 1..=LONGEST_PROMPT_TOKENS {
        let (miles, wind) = (day * 37 % 190, ["north", "east", "south", "west"][day * day % 7 % 4]);
        let entry =
            format!("On day {day} we sailed {miles} miles with the wind from the {wind}.\n");
        tokens += tokenizer.encode(&entry).map_err(TaskError::execution)?.plain.len();
        if tokens > room.min(LONGEST_PROMPT_TOKENS) {
            break;
        }
        text += &entry;
    }
    Ok(text + "Describe this voyage.")
}
