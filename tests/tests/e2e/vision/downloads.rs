//! A vision model's processor files come from the hub with its weights.

use std::ffi::OsStr;
use std::fs;

use crynux_tests::{Launch, Tiny};

use crate::tiny_hub::{TinyHub, tree};

const IMAGE_CONFIG: &str = "preprocessor_config.json";

#[test]
fn processor_files_are_fetched_also_into_a_cache_that_was_filled_without_them() {
    let folder = tempfile::tempdir().unwrap();
    let image = folder.path().join("grey.png");
    let mut encoder = png::Encoder::new(fs::File::create(&image).unwrap(), 16, 16);
    encoder.set_color(png::ColorType::Grayscale);
    encoder.write_header().unwrap().write_image_data(&Vec::from_iter(0..=255)).unwrap();
    let ask = |model: &OsStr| {
        let launch = Launch::run_on_cpu(1).option("--model", model).option("--image", &image);
        launch.args(["--prompt", "What is it?", "--max-new-tokens", "12"])
    };

    for name in ["smolvlm", "qwen2-5-vl"] {
        let (hub, id) = (TinyHub::start(), format!("vision/{name}"));
        let published = Tiny::made_by("vision").model(name);
        let (expected, from_hub) =
            (ask(published.as_ref()).succeeds(), || hub.serving(ask(id.as_ref())));
        assert_eq!(from_hub().succeeds(), expected);
        assert_eq!(hub.sent(""), Vec::from_iter(tree(&published)));

        let requests = hub.web.requests();
        assert_eq!(from_hub().succeeds(), expected);
        fs::remove_file(hub.snapshot(&id).join(IMAGE_CONFIG)).unwrap();
        from_hub().arg("--offline").fails_with(&[IMAGE_CONFIG]);
        assert_eq!(hub.web.requests(), requests);

        assert_eq!(from_hub().succeeds(), expected);
        assert_eq!(hub.sent(".safetensors").len(), 1);
    }
}
