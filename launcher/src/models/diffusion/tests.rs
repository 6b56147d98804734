//! Tests of describing pipelines, finding their weights and reading LoRAs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crynux_protocol::description::DType;
use crynux_protocol::diffusion::{Adapter, Pipeline};
use crynux_protocol::weights::Weights;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{PipelinePaths, describe, locate};

const VAE: &str = "vae/diffusion_pytorch_model.safetensors";
const QUERY: &str = "down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q";

/// Names and shapes. A tensor without dimensions holds 3 in float16, and the others zeros.
type Shapes = Vec<(String, Vec<usize>)>;

fn save(path: &Path, shapes: &Shapes, settings: Option<Value>) {
    let data = |shape: &[usize]| match shape {
        [] => vec![0x00, 0x42],
        _ => vec![0; 2 * shape.iter().product::<usize>()],
    };
    let data: Vec<_> = shapes.iter().map(|(_, shape)| data(shape)).collect();
    let views = shapes.iter().zip(&data).map(|((name, shape), data)| {
        (name, TensorView::new(Dtype::F16, shape.clone(), data).unwrap())
    });
    let metadata = settings.map(|it| [("lora_adapter_metadata".into(), it.to_string())].into());
    fs::write(path, safetensors::serialize(views, metadata).unwrap()).unwrap();
}

/// A two-level SD 1.x pipeline.
struct Folder {
    sources: PipelinePaths,
    _root: TempDir,
}

impl Folder {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let sources = PipelinePaths { base: root.path().into(), ..PipelinePaths::default() };
        let folder = Self { sources, _root: root };
        let index = json!({"_class_name": "StableDiffusionPipeline", "safety_checker": [null, null],
            "unet": ["", "UNet2DConditionModel"], "vae": ["", "AutoencoderKL"],
            "text_encoder": ["", "CLIPTextModel"]});
        folder.configure("model_index.json", index);
        let encoder = json!({"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
            "vocab_size": 9});
        folder.configure("text_encoder/config.json", encoder);
        let unet = json!({"block_out_channels": [8, 16], "norm_num_groups": 2,
            "cross_attention_dim": 8, "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
            "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"]});
        folder.configure("unet/config.json", unet);
        folder
            .configure("vae/config.json", json!({"block_out_channels": [4], "norm_num_groups": 2}));
        folder.store("text_encoder/model.safetensors", |name| format!("text_model.{name}"));
        folder.store("unet/diffusion_pytorch_model.safetensors", str::to_owned);
        folder.store(VAE, str::to_owned);
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.sources.base.join(name)
    }

    /// Adds to what the file already says.
    fn configure(&self, name: &str, settings: Value) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let mut all: Value =
            fs::read(&path).map_or(json!({}), |it| serde_json::from_slice(&it).unwrap());
        all.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        fs::write(path, all.to_string()).unwrap();
    }

    /// Writes the network whose folder the file is in.
    fn store(&self, file: &str, rename: impl Fn(&str) -> String) {
        let pipeline = describe(&self.sources).unwrap();
        let components =
            pipeline.components().into_iter().filter(|it| file.starts_with(it.network()));
        let parameters = components.flat_map(|component| pipeline.parameters(component));
        save(&self.path(file), &parameters.map(|it| (rename(&it.name), it.shape)).collect(), None);
    }

    fn located(&self) -> Result<(Pipeline, Vec<PathBuf>), String> {
        let mut pipeline = describe(&self.sources).map_err(|error| error.to_string())?;
        match locate(&mut pipeline, &self.sources).map_err(|error| error.to_string())? {
            Weights::Checkpoint(checkpoint) => {
                Ok((pipeline, checkpoint.files.into_iter().map(|file| file.path).collect()))
            }
            Weights::Random => unreachable!(),
        }
    }

    fn adapters(
        &mut self,
        shapes: Shapes,
        settings: Option<Value>,
    ) -> Result<BTreeMap<String, Adapter>, String> {
        save(&self.path("lora.safetensors"), &shapes, settings);
        self.sources.lora = Some((self.sources.base.clone(), 2.0));
        Ok(self.located()?.0.adapters)
    }
}

/// The two matrices of rank 2 for a weight of this shape. `key` has a `*` for their names.
fn pair(key: &str, names: [&str; 2], shape: &[usize]) -> Shapes {
    let [down, up] = names.map(|name| key.replace('*', name));
    vec![(down, [&[2], &shape[1..]].concat()), (up, vec![shape[0], 2])]
}

fn peft_pair() -> Shapes {
    pair(&format!("unet.{QUERY}.lora_*.weight"), ["A", "B"], &[16, 16])
}

/// The counts are those of diffusers' and transformers' modules; of the VAE, only what decodes.
#[test]
#[ignore = "needs ../shared"]
fn real_pipelines_have_the_parameters_that_diffusers_gives_them() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/model-configs");
    let (encoder, vae) = (("text_encoder", 123_060_480), ("vae", 49_490_199));
    let older = [encoder, ("unet", 859_520_964), vae, ("safety_checker", 303_981_588)];
    let xl = [encoder, ("text_encoder_2", 694_659_840), ("unet", 2_567_463_684), vae];
    for (name, expected, vae_bytes) in [
        ("runwayml--stable-diffusion-v1-5", older, 2),
        ("stabilityai--stable-diffusion-xl-base-1.0", xl, 4),
    ] {
        let pipeline =
            describe(&PipelinePaths { base: root.join(name), ..PipelinePaths::default() }).unwrap();
        let units = pipeline.units(DType::Float16, 1 << 20);
        let mut counts = BTreeMap::new();
        for (component, unit) in pipeline.components().into_iter().zip(&units) {
            *counts.entry(component.network()).or_insert(0) += unit.parameters;
        }
        assert_eq!(counts, expected.into(), "{name}");
        assert_eq!(units[pipeline.unet_units().end].weight_bytes, vae.1 * vae_bytes);
        assert_eq!(pipeline.pixels_per_latent(), 8);
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (file, key, value) in [
        ("model_index.json", "_class_name", json!("FluxPipeline")),
        ("model_index.json", "vae", json!(["diffusers", "AutoencoderTiny"])),
        ("text_encoder/config.json", "hidden_act", json!("relu")),
        ("unet/config.json", "in_channels", json!(9)),
        ("unet/config.json", "class_embed_type", json!("timestep")),
        ("unet/config.json", "addition_embed_type", json!("text_time")),
        ("unet/config.json", "cross_attention_dim", json!(16)),
        ("unet/config.json", "block_out_channels", json!([])),
        ("unet/config.json", "attention_head_dim", json!([2, 0])),
        ("unet/config.json", "up_block_types", json!(["UpBlock2D", "AttnUpBlock2D"])),
        ("vae/config.json", "latent_channels", json!(16)),
        ("vae/config.json", "quantization_config", json!({})),
    ] {
        let folder = Folder::new();
        folder.configure(file, json!({key: value}));
        let message = folder.located().unwrap_err();
        assert!(message.contains(file) && message.contains(&format!("`{key}`")), "{message}");
    }
}

#[test]
fn a_variant_is_used_where_it_exists_and_older_names_are_found() {
    let mut folder = Folder::new();
    let variant = "vae/diffusion_pytorch_model.fp16.safetensors";
    folder.store(variant, |name| name.replace("to_q", "query").replace("to_out.0", "proj_attn"));
    let plain = folder.located().unwrap().1;
    assert_eq!(plain[2], folder.path(VAE));
    fs::remove_file(folder.path(VAE)).unwrap();
    assert!(folder.located().unwrap_err().contains("name that file's variant"));
    folder.sources.variant = Some("fp16".into());
    assert_eq!(folder.located().unwrap().1, [&plain[..2], &[folder.path(variant)]].concat());
}

#[test]
fn a_replacement_may_be_a_single_file() {
    let mut folder = Folder::new();
    folder.store("vae-other.safetensors", str::to_owned);
    folder.sources.vae = Some(folder.path("vae-other.safetensors"));
    assert_eq!(folder.located().unwrap().1[2], folder.path("vae-other.safetensors"));
    folder.sources.unet = folder.sources.vae.clone();
    assert!(folder.located().unwrap_err().contains("conv_in.weight is missing"));
}

#[test]
fn weights_of_another_shape_and_a_listed_checker_without_any_are_errors() {
    let folder = Folder::new();
    folder.configure("text_encoder/config.json", json!({"vocab_size": 10}));
    assert!(folder.located().unwrap_err().contains("[9, 8], but config.json implies [10, 8]"));
    let folder = Folder::new();
    folder.configure(
        "model_index.json",
        json!({"safety_checker": ["", "StableDiffusionSafetyChecker"]}),
    );
    assert!(folder.located().unwrap_err().contains("safety_checker"));
}

#[test]
fn every_lora_key_format_finds_its_module() {
    let flat = QUERY.replace('.', "_");
    let processor = QUERY.replace("to_q", "processor.to_q_lora");
    let (square, filters) = (&[16, 16][..], &[16, 16, 3, 3][..]);
    let mut folder = Folder::new();
    for (key, module, shape) in [
        (format!("unet.{QUERY}.lora"), QUERY, square),
        (format!("unet.{processor}"), QUERY, square),
        (format!("lora_unet_{flat}.lora"), QUERY, square),
        ("lora_unet_input_blocks_4_1_transformer_blocks_0_attn1_to_q.lora".into(), QUERY, square),
        (
            "lora_unet_input_blocks_3_0_op.lora".into(),
            "down_blocks.0.downsamplers.0.conv",
            &[8, 8, 3, 3],
        ),
        ("lora_unet_middle_block_2_in_layers_2.lora".into(), "mid_block.resnets.1.conv1", filters),
        (
            "lora_unet_output_blocks_1_1_proj_in.lora".into(),
            "up_blocks.0.attentions.1.proj_in",
            square,
        ),
        ("lora_unet_output_blocks_2_2_conv.lora".into(), "up_blocks.0.upsamplers.0.conv", filters),
    ] {
        let joint = if key.starts_with("unet") { '.' } else { '_' };
        let shapes = pair(&format!("{key}{joint}*.weight"), ["down", "up"], shape);
        let expected = [(format!("unet.{module}"), Adapter { rank: 2, scale: 2.0 })];
        assert_eq!(folder.adapters(shapes, None), Ok(expected.into()), "{key}");
    }
}

#[test]
fn an_alpha_comes_from_its_tensor_or_from_the_files_metadata() {
    let mut folder = Folder::new();
    let mut scale =
        |shapes, metadata| folder.adapters(shapes, metadata).unwrap().pop_first().unwrap().1.scale;
    let key = "lora_te_text_model_encoder_layers_0_mlp_fc1";
    let mut kohya = pair(&format!("{key}.lora_*.weight"), ["down", "up"], &[8, 8]);
    kohya.push((format!("{key}.alpha"), vec![]));
    assert_eq!(scale(kohya, None), 3.0);
    assert_eq!(scale(peft_pair(), Some(json!({"unet.lora_alpha": 8}))), 8.0);
    let patterns = json!({"unet.lora_alpha": 8, "unet.alpha_pattern": {"q": 1, "attn1.to_q": 5}});
    assert_eq!(scale(peft_pair(), Some(patterns)), 5.0);
}

#[test]
fn a_lora_that_does_not_fit_is_an_error() {
    let with =
        |key: &str| [peft_pair(), vec![(format!("unet.{QUERY}.{key}"), vec![2, 16])]].concat();
    let mut folder = Folder::new();
    for (shapes, cause) in [
        (with("dora_scale"), "to_q.dora_scale is not a standard LoRA matrix"),
        (with("lora.down.weight"), "two names for one tensor"),
        (with("alpha"), "not one finite number"),
        (peft_pair()[..1].into(), "lacks one of the two matrices"),
        (pair(&format!("unet.{QUERY}.lora_*.weight"), ["A", "B"], &[16, 32]), "for another model"),
        (Vec::new(), "no tensors"),
    ] {
        let message = folder.adapters(shapes, None).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}
