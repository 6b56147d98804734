//! Tests of finding and validating tensors, on a one-layer GPT-2.

use std::fs;
use std::path::PathBuf;

use crynux_protocol::description::{DType, Part, TensorId};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::models::ModelConfig;

const SINGLE: &str = "model.safetensors";

/// A tensor whose every byte is `fill`.
#[derive(Clone)]
struct Tensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    fill: u8,
}

/// The tensors of a one-layer GPT-2 in the order of a forward pass, each filled with its index.
fn tensors(prefix: &str) -> Vec<Tensor> {
    let mut shapes = vec![("wte.weight".into(), vec![6, 4]), ("wpe.weight".into(), vec![3, 4])];
    for (module, shape) in [
        ("h.0.ln_1", vec![4]),
        ("h.0.attn.c_attn", vec![4, 12]),
        ("h.0.attn.c_proj", vec![4, 4]),
        ("h.0.ln_2", vec![4]),
        ("h.0.mlp.c_fc", vec![4, 16]),
        ("h.0.mlp.c_proj", vec![16, 4]),
        ("ln_f", vec![4]),
    ] {
        let outputs = shape[shape.len() - 1];
        shapes.push((format!("{module}.weight"), shape));
        shapes.push((format!("{module}.bias"), vec![outputs]));
    }
    let tensor = |((name, shape), fill)| Tensor {
        name: format!("{prefix}{name}"),
        dtype: Dtype::F16,
        shape,
        fill,
    };
    shapes.into_iter().zip(0..).map(tensor).collect()
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let config = json!({"model_type": "gpt2", "vocab_size": 6, "n_positions": 3,
                            "n_embd": 4, "n_head": 2, "n_layer": 1});
        fs::write(folder.path("config.json"), format!("\u{feff}{config}\r\n")).unwrap();
        folder
    }

    fn with_tensors(tensors: &[Tensor]) -> Self {
        let folder = Self::new();
        folder.save(SINGLE, tensors);
        folder
    }

    fn sharded(index: &str) -> Self {
        let (folder, tensors) = (Self::new(), tensors("transformer."));
        let mut map = Map::new();
        for (file, shard) in ["a.safetensors", "b.safetensors"].into_iter().zip(tensors.chunks(8)) {
            folder.save(file, shard);
            map.extend(shard.iter().map(|tensor| (tensor.name.clone(), file.into())));
        }
        fs::write(folder.path(index), json!({"weight_map": map}).to_string()).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn save(&self, name: &str, tensors: &[Tensor]) {
        let size = |t: &Tensor| t.shape.iter().product::<usize>() * t.dtype.bitsize() / 8;
        let data: Vec<_> = tensors.iter().map(|tensor| vec![tensor.fill; size(tensor)]).collect();
        let views = tensors.iter().zip(&data).map(|(tensor, data)| {
            (&tensor.name, TensorView::new(tensor.dtype, tensor.shape.clone(), data).unwrap())
        });
        fs::write(self.path(name), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    /// The head stays tied whatever is stored, as if the weights arrived after the config was read.
    fn config(&self) -> ModelConfig {
        let mut config = ModelConfig::load(self.0.path()).unwrap();
        config.description.tied_head = true;
        config
    }

    #[track_caller]
    fn assert_loads(&self) {
        let config = self.config();
        let checkpoint = config.checkpoint(self.0.path()).unwrap();
        assert!(!checkpoint.tensors.contains_key(&TensorId::weight(None, Part::Head)));
        for (tensor, fill) in config.description.tensors().iter().zip(0..) {
            let location = checkpoint.tensors[&tensor.id];
            let file = fs::read(&checkpoint.files[location.file].path).unwrap();
            let size = tensor.elements() as usize * location.dtype.bytes();
            assert_eq!(file[location.offset as usize..][..size], vec![fill; size], "{tensor:?}");
        }
    }

    #[track_caller]
    fn assert_refused(&self, words: &[&str]) {
        let message = self.config().checkpoint(self.0.path()).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{message}");
    }
}

#[test]
fn tensors_are_found_with_or_without_the_prefix() {
    Folder::with_tensors(&tensors("")).assert_loads();
    Folder::with_tensors(&tensors("transformer.")).assert_loads();
}

#[test]
fn an_index_of_any_name_is_followed_past_other_files_and_through_links() {
    for index in ["model.safetensors.index.json", "other.safetensors.index.json"] {
        let folder = Folder::sharded(index);
        fs::write(folder.path("consolidated.safetensors"), "a stray").unwrap();
        fs::rename(folder.path("b.safetensors"), folder.path("blob")).unwrap();
        folder.assert_refused(&["b.safetensors", "missing"]);
        std::os::unix::fs::symlink("blob", folder.path("b.safetensors")).unwrap();
        folder.assert_loads();
        fs::remove_file(folder.path("blob")).unwrap();
        folder.assert_refused(&["b.safetensors", "link to blob"]);
    }
}

#[test]
fn a_wrong_index_is_explained() {
    let index = "model.safetensors.index.json";
    let folder = Folder::sharded(index);
    folder.save("a.safetensors", &tensors("transformer.")[1..8]);
    folder.assert_refused(&["transformer.wte.weight", "a.safetensors", "index"]);
    fs::write(folder.path(index), r#"{"weight_map": {"wte.weight": "../a"}}"#).unwrap();
    folder.assert_refused(&["outside"]);
    fs::write(folder.path(index), "{").unwrap();
    folder.assert_refused(&[index, "JSON"]);
}

#[test]
fn a_tied_matrix_may_be_stored_under_either_name_or_both() {
    let stored = tensors("");
    let head = Tensor { name: "lm_head.weight".into(), ..stored[0].clone() };
    let with = |rest: &[Tensor], head: Tensor| Folder::with_tensors(&[rest, &[head]].concat());
    with(&stored, head.clone()).assert_loads();
    with(&stored[1..], head.clone()).assert_loads();
    with(&stored, Tensor { fill: 99, ..head }).assert_refused(&["tie_word_embeddings"]);
}

#[test]
fn only_a_head_stored_beside_the_embedding_is_untied() {
    let mut stored = tensors("");
    stored.push(Tensor { name: "lm_head.weight".into(), fill: 99, ..stored[0].clone() });
    let last = stored.len() - 1;
    for (tensors, untied) in [(&stored[..], true), (&stored[1..], false), (&stored[..last], false)]
    {
        let folder = Folder::with_tensors(tensors);
        let config = ModelConfig::load(folder.0.path()).unwrap();
        let found = config.checkpoint(folder.0.path()).unwrap().tensors;
        assert_eq!(found.contains_key(&TensorId::weight(None, Part::Head)), untied);
    }
}

#[test]
fn damaged_files_are_explained() {
    let folder = Folder::with_tensors(&tensors(""));
    let whole = fs::read(folder.path(SINGLE)).unwrap();
    for (bytes, cause) in [
        (&whole[..0], "truncated in its header, at 0 bytes"),
        (&whole[..20], "truncated in its header, at 20 bytes"),
        (&whole[..whole.len() - 1], "truncated"),
        (&[&whole[..], b"x"].concat(), "not a valid"),
        (b"<!DOCTYPE html>", "not a valid"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ] {
        fs::write(folder.path(SINGLE), bytes).unwrap();
        folder.assert_refused(&[SINGLE, cause]);
    }
}

#[test]
fn tensors_that_disagree_with_the_configuration_are_named() {
    let mut stored = tensors("transformer.");
    stored.pop();
    Folder::with_tensors(&stored).assert_refused(&["transformer.ln_f.bias", "missing"]);
    stored[1].shape = vec![4, 3];
    Folder::with_tensors(&stored).assert_refused(&["wpe.weight", "[4, 3]", "[3, 4]"]);
    stored[0].dtype = Dtype::I8;
    Folder::with_tensors(&stored).assert_refused(&["wte.weight", "I8", "not supported"]);
}

#[test]
fn folders_without_usable_weights_say_what_they_hold() {
    let folder = Folder::new();
    folder.assert_refused(&["download the weights"]);
    fs::write(folder.path("pytorch_model.bin"), "").unwrap();
    folder.assert_refused(&["pytorch_model.bin", "convert"]);
    fs::write(folder.path("model-1.safetensors"), "").unwrap();
    folder.assert_refused(&["model-1.safetensors", "download the index"]);
}

#[test]
fn the_automatic_dtype_is_the_configurations_then_the_first_tensors() {
    let folder = Folder::new();
    let mut config = folder.config();
    assert_eq!(config.auto_dtype(folder.0.path()), DType::Float32);
    let mut stored = tensors("");
    stored.iter_mut().min_by_key(|tensor| tensor.name.clone()).unwrap().dtype = Dtype::BF16;
    folder.save(SINGLE, &stored);
    assert_eq!(config.auto_dtype(folder.0.path()), DType::BFloat16);
    config.dtype = Some(DType::Float16);
    assert_eq!(config.auto_dtype(folder.0.path()), DType::Float16);
}
