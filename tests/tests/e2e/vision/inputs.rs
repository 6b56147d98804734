//! Images become the pixels, tokens and positions that they do in transformers.

use base64::prelude::{BASE64_STANDARD, Engine};
use crynux_launch::crynux::task::{self as crynux, LlmTask, TaskError};
use crynux_launch::models::ModelConfig;
use crynux_launch::text::generation::GenerationDefaults;
use crynux_launch::text::prompt::{Tokenizer, TokenizerMode};
use crynux_launch::text::vision_input::{DecodeMode, ImageError, ImageFile, MAX_IMAGES, Processor};
use crynux_protocol::job::Job;
use crynux_tests::Tiny;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const CONTEXT: usize = 4096;

fn expected(key: &str) -> &'static [Value] {
    Tiny::made_by("images").expected()[key].as_array().unwrap()
}

pub fn file(name: &str) -> Vec<u8> {
    let case = expected("files").iter().find(|case| case["name"] == name).unwrap();
    BASE64_STANDARD.decode(case["base64"].as_str().unwrap()).unwrap()
}

fn digest(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn job(task: &Value) -> Result<Job, TaskError> {
    let task = LlmTask::parse(&task.to_string()).unwrap();
    let folder = Tiny::made_by("images").model(&task.model);
    let description = ModelConfig::load(&folder).unwrap().description;
    let (tokenizer, vision) = (
        Tokenizer::load(&folder, TokenizerMode::AutoTokenizer(Default::default())).unwrap(),
        description.vision.unwrap(),
    );
    let processor = Processor::load(&folder, &vision, &tokenizer).unwrap();
    let defaults = GenerationDefaults::load(&folder).unwrap();
    let mut prepared =
        crynux::prepare_with_processor(&task, &tokenizer, &defaults, &processor, CONTEXT)?.request;
    let announced = prepared.job.clone();
    prepared.decode_images()?;
    assert_eq!(prepared.job.without_pixels(), announced);
    Ok(prepared.job)
}

/// A JPEG whose header claims this size. Decoding it would fail.
pub fn jpeg_with_size(width: u16, height: u16) -> Vec<u8> {
    let mut jpeg = file("grey.jpg");
    let at = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap() + 5;
    jpeg[at..at + 4].copy_from_slice([height, width].map(u16::to_be_bytes).as_flattened());
    jpeg
}

#[test]
fn files_decode_as_displayed_and_as_in_torchvision() {
    let mut wrong = Vec::new();
    for case in expected("files") {
        for (reading, key) in [(DecodeMode::Displayed, "displayed"), (DecodeMode::Stock, "stock")] {
            let name = case["name"].as_str().unwrap();
            let file = ImageFile::from_base64(case["base64"].as_str().unwrap(), reading).unwrap();
            let picture = file.decode().unwrap_or_else(|error| panic!("{name} {error}"));
            assert_eq!((file.size().height, file.size().width), (picture.height, picture.width));
            let ours = match (reading, file.differs_from_stock()) {
                (DecodeMode::Stock, Some(_)) => {
                    assert!(
                        case[key] != case["pillow"] || name == "inset.gif",
                        "{name} is doubted"
                    );
                    continue;
                }
                _ => {
                    json!({"size": [picture.height, picture.width], "pixels": digest(&picture.rgb)})
                }
            };
            wrong.extend((ours != case[key]).then(|| format!("{name} {key}")));
        }
    }
    assert!(wrong.is_empty() && expected("files").len() > 100, "{wrong:?}");
}

#[test]
fn tasks_become_the_processors_pixels_tokens_and_positions() {
    for (index, case) in expected("tasks").iter().enumerate() {
        let Job { prompt, images, .. } = job(&case["task"]).unwrap();
        let images = images.unwrap();
        let bytes = images.pictures.iter().flat_map(|picture| &picture.rgb);
        let levels = bytes.zip(images.levels.iter().cycle());
        let values: Vec<_> =
            levels.flat_map(|(&byte, of)| of[usize::from(byte)].to_le_bytes()).collect();
        let sizes: Vec<_> = images.pictures.iter().map(|it| [it.height, it.width]).collect();
        let ours = json!({"tokens": prompt, "sizes": sizes, "pixels": digest(&values), "positions": images.positions});
        for (key, ours) in ours.as_object().unwrap() {
            assert_eq!(
                *ours, case["made"][key],
                "{key} of task {index}, {}",
                case["task"]["model"]
            );
        }
    }
}

#[test]
fn a_damaged_file_is_an_error_or_a_whole_picture() {
    let names =
        ["palette-4-interlaced.png", "3x18-2-progressive.jpg", "turned-6.webp", "clear.gif"];
    for name in names.into_iter().chain(["turned-6.jpeg", "animated.png", "animated.webp"]) {
        let whole = file(name);
        let decode = |bytes: &[u8], reading| ImageFile::open(bytes.into(), reading)?.decode();
        let cut = decode(&whole[..whole.len() / 3], DecodeMode::Displayed);
        assert!(matches!(cut, Err(ImageError::Unreadable { .. })), "{name}");
        for at in (0..400).chain((400..whole.len()).step_by(17)).filter(|&at| at < whole.len()) {
            let mut damaged = whole.clone();
            damaged[at] ^= 1 << (at % 3);
            for reading in [DecodeMode::Displayed, DecodeMode::Stock] {
                for picture in
                    [&damaged, &whole[..at]].into_iter().flat_map(|it| decode(it, reading))
                {
                    assert_eq!(
                        picture.rgb.len(),
                        picture.height * picture.width * 3,
                        "{name} {at}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_jpeg_on_which_decoders_disagree_is_refused_for_a_task() {
    let mut loud = file("quality-100.jpg");
    let steps = loud.windows(2).position(|marker| marker == [0xff, 0xdb]).unwrap() + 5;
    loud[steps..steps + 64].fill(50);
    let mut unfinished = file("67x45-2-progressive.jpg");
    unfinished.truncate(unfinished.windows(2).rposition(|marker| marker == [0xff, 0xda]).unwrap());
    unfinished.extend([0xff, 0xd9]);
    for jpeg in [loud, unfinished] {
        let decodes = |reading| ImageFile::open(jpeg.clone(), reading).unwrap().decode().is_ok();
        assert_eq!((decodes(DecodeMode::Displayed), decodes(DecodeMode::Stock)), (true, false));
    }
}

#[test]
fn what_cannot_run_is_refused_before_decoding() {
    let small = || jpeg_with_size(99, 99);
    for (model, files, text, words) in [
        ("qwen3", vec![jpeg_with_size(9000, 9000)], "?", "image 1 is 9000×9000 pixels"),
        ("qwen3", vec![jpeg_with_size(8000, 8000); 5], "?", "320000000 pixels in all"),
        ("qwen3", vec![small(); MAX_IMAGES + 1], "?", "there are 65 images"),
        ("qwen3", vec![jpeg_with_size(2000, 2000); 60], "?", "tokens, and the limit is 4096"),
        ("qwen3", vec![small()], &"long ".repeat(CONTEXT), "tokens, and the limit is 4096"),
        ("qwen3", vec![small(), jpeg_with_size(2010, 10)], "?", "image 2 is 2010×10 pixels"),
        ("qwen3", vec![small()], "<|image_pad|>", "image tokens (2) do not match its images (1)"),
        ("qwen3", vec![small()], "<|video_pad|>", "video token"),
        ("bicubic", vec![small()], "<image>", "image tokens (2) do not match its images (1)"),
        ("bicubic", vec![b"BM and so on".into()], "?", "image 1 is not a PNG, JPEG, WebP or GIF"),
        ("bicubic", vec![small()], "?", "image 1 cannot be read as JPEG"),
    ] {
        let image = |file| json!({"type": "image", "base64": BASE64_STANDARD.encode(file)});
        let blocks = files.into_iter().map(image).chain([json!({"type": "text", "text": text})]);
        let messages = json!([{"role": "user", "content": blocks.collect::<Value>()}]);
        let error = job(&json!({"model": model, "messages": messages})).unwrap_err();
        assert!(error.detail.contains(words), "{words}: {error}");
    }
}

#[test]
fn a_task_says_when_the_stock_worker_would_see_other_pixels() {
    let differs = |name, arguments: Value| {
        let block = json!({"type": "image", "base64": BASE64_STANDARD.encode(file(name))});
        let task =
            json!({"model": "m", "messages": [{"content": [block]}], "template_args": arguments});
        crynux::images_differ_from_stock(&LlmTask::parse(&task.to_string()).unwrap())
    };
    assert_eq!(differs("turned-6.jpeg", json!({"enable_thinking": false})), None);
    assert!(differs("rgb-16.png", json!({})).unwrap().contains("16-bit"));
    assert!(differs("rgb-8.png", json!({"max_pixels": 4096})).unwrap().contains("template_args"));
}
