//! Tests of finding a head of two experts, in checkpoints that hold little else.

use std::fs;

use crynux_protocol::description::Part;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, json};
use tempfile::TempDir;

use super::*;

type Tensors = Vec<(String, Dtype, Vec<usize>)>;

fn head(has_stacked_experts: bool) -> Tensors {
    let mut all = Tensors::new();
    let mut add = |prefix: &str, names: &str, shape: &[usize]| {
        let name = |name| (format!("mtp.{prefix}{name}"), Dtype::BF16, shape.to_vec());
        all.extend(names.split(' ').map(name));
    };
    add("", "pre_fc_norm_embedding.weight pre_fc_norm_hidden.weight norm.weight", &[32]);
    add("", "fc.weight", &[32, 64]);
    add("layers.0.", "input_layernorm.weight post_attention_layernorm.weight", &[32]);
    add("layers.0.self_attn.", "q_norm.weight k_norm.weight", &[32]);
    add("layers.0.self_attn.", "q_proj.weight", &[64, 32]);
    add("layers.0.self_attn.", "k_proj.weight v_proj.weight o_proj.weight", &[32, 32]);
    add("layers.0.mlp.", "gate.weight", &[2, 32]);
    add("layers.0.mlp.", "shared_expert_gate.weight", &[1, 32]);
    let mlp = "gate_proj.weight up_proj.weight down_proj.weight";
    add("layers.0.mlp.shared_expert.", mlp, &[32, 32]);
    if has_stacked_experts {
        add("layers.0.mlp.experts.", "gate_up_proj", &[2, 64, 32]);
        add("layers.0.mlp.experts.", "down_proj", &[2, 32, 32]);
    } else {
        (0..2).for_each(|expert| add(&format!("layers.0.mlp.experts.{expert}."), mlp, &[32, 32]));
    }
    all
}

struct Folder(TempDir);

impl Folder {
    /// Its settings quantise every matrix.
    fn new(declared_layers: usize) -> Self {
        let config = json!({
            "model_type": "qwen3_5_moe_text", "hidden_size": 32, "num_hidden_layers": 2,
            "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "num_experts": 2,
            "num_experts_per_tok": 1, "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32, "mtp_num_hidden_layers": declared_layers,
            "rope_parameters": {"mrope_section": [2, 1, 1]}, "full_attention_interval": 2,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]},
        });
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        Self(folder)
    }

    fn save(&self, name: &str, tensors: &Tensors) {
        let zeros = [0; 1 << 14];
        let views = tensors.iter().map(|(name, dtype, shape)| {
            let data = &zeros[..shape.iter().product::<usize>() * dtype.bitsize() / 8];
            (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
        });
        fs::write(self.0.path().join(name), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    fn index(&self, files: &[(&str, &Tensors)]) {
        let entries = files.iter().flat_map(|(file, all)| all.iter().map(move |it| (&it.0, file)));
        let map = Map::from_iter(entries.map(|(name, &file)| (name.clone(), file.into())));
        fs::write(self.0.path().join(INDEX), json!({"weight_map": map}).to_string()).unwrap();
    }

    fn found(&self) -> Result<Option<Drafter>, HeadError> {
        ModelConfig::load(self.0.path()).unwrap().prediction_head(self.0.path())
    }

    /// The parts that are expected to stay packed.
    fn packed(&self) -> Option<Vec<Part>> {
        let head = ModelConfig::load(self.0.path()).unwrap().expected_head(self.0.path());
        Some(head.unwrap()?.formats.iter().map(|(id, _)| id.part).collect())
    }
}

fn norm() -> Tensors {
    vec![("model.norm.weight".into(), Dtype::BF16, vec![32])]
}

#[test]
fn the_tensors_decide_whether_there_is_a_head_and_what_of_it_is_quantised() {
    assert_eq!(Folder::new(0).packed(), None);
    let folder = Folder::new(1);
    assert!(folder.packed().unwrap().contains(&Part::ExpertDown));
    folder.save("model.safetensors", &norm());
    assert_eq!(folder.packed(), None);

    let folder = Folder::new(0);
    for has_stacked_experts in [false, true] {
        let mut tensors = head(has_stacked_experts);
        folder.save("model.safetensors", &tensors);
        assert_eq!(folder.packed(), Some(vec![]));
        tensors.iter_mut().find(|it| it.0 == "mtp.fc.weight").unwrap().1 = Dtype::F8_E4M3;
        tensors.push(("mtp.fc.weight_scale_inv".into(), Dtype::BF16, vec![1, 2]));
        folder.save("model.safetensors", &tensors);
        assert_eq!(folder.packed(), Some(vec![Part::InputProjection]));
    }
}

#[test]
fn a_head_may_have_a_file_of_its_own_beside_shards_or_a_single_file() {
    for model_file in ["model-1-of-1.safetensors", "model.safetensors"] {
        let folder = Folder::new(1);
        folder.index(&[(model_file, &norm()), ("extra.safetensors", &head(true))]);
        if model_file != "model.safetensors" {
            assert_eq!(folder.packed(), Some(vec![]), "the index has no scales");
        }
        folder.save(model_file, &norm());
        folder.save("extra.safetensors", &head(true));
        let weights = folder.found().unwrap().unwrap().weights;
        let paths = Vec::from_iter(weights.files().iter().map(|file| file.path.clone()));
        assert_eq!(paths, [folder.0.path().join("extra.safetensors")]);
    }
}

#[test]
fn a_head_that_is_incomplete_or_of_another_shape_is_an_error_that_names_the_tensor() {
    let (folder, mut tensors) = (Folder::new(1), head(false));
    let fc = tensors.iter().position(|it| it.0 == "mtp.fc.weight").unwrap();
    tensors[fc].2 = vec![32, 32];
    for wanted in ["has the shape [32, 32]", "is missing"] {
        folder.save("model.safetensors", &tensors);
        let error = folder.found().unwrap_err().to_string();
        assert!(error.contains("mtp.fc.weight") && error.contains(wanted), "{error}");
        tensors.remove(fc);
    }
}
