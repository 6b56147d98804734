//! A checkpoint whose tensors contradict its settings is refused, with the tensor's name.

use std::collections::BTreeMap;
use std::fs;

use crynux_tests::{Launch, same_weights};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

use super::{dequantized, tiny};

#[derive(Clone, Copy, Debug)]
enum Lie {
    Missing,
    OneRowShort,
    Transposed,
    HasDtype(Dtype),
    EndsWith(&'static [u8]),
}

fn damaged(model: &str, tensor: &str, lie: Lie) -> TempDir {
    let copy = tiny().copy_of(model);
    let path = copy.path().join("model.safetensors");
    let file = fs::read(&path).unwrap();
    let mut tensors = BTreeMap::from_iter(SafeTensors::deserialize(&file).unwrap().tensors());
    let own = tensors.remove(tensor).unwrap_or_else(|| panic!("{model} has no {tensor}"));
    let (mut dtype, mut shape, mut bytes) =
        (own.dtype(), own.shape().to_vec(), own.data().to_vec());
    match lie {
        Lie::Missing => {}
        Lie::OneRowShort => {
            bytes.truncate(bytes.len() / shape[0] * (shape[0] - 1));
            shape[0] -= 1;
        }
        Lie::Transposed => shape.reverse(),
        Lie::HasDtype(other) => dtype = other,
        Lie::EndsWith(end) => drop(bytes.splice(bytes.len() - end.len().., end.to_vec())),
    }
    if !matches!(lie, Lie::Missing) {
        tensors.insert(tensor.into(), TensorView::new(dtype, shape, &bytes).unwrap());
    }
    safetensors::serialize_to_file(tensors, None, &path).unwrap();
    copy
}

fn run(model: &TempDir) -> Launch {
    Launch::run_on_cpu(1).option("--model", model.path()).option("--prompt", "Hi")
}

#[test]
fn the_launcher_refuses_a_wrong_tensor_by_name() {
    use Lie::*;
    for (model, tensor, lie, cause) in [
        ("fp8-block", "0.mlp.experts.3.up_proj.weight_scale_inv", Missing, "missing"),
        ("fp8-block", "1.mlp.up_proj.weight_scale_inv", Transposed, "[2, 3], not [3, 2]"),
        ("fp8-block", "1.mlp.up_proj.weight", HasDtype(Dtype::F8_E5M2), "F8_E5M2"),
        ("fp8-stacked", "3.mlp.experts.down_proj_scale_inv", OneRowShort, "shape"),
        ("mxfp4", "1.mlp.experts.gate_up_proj_blocks", Missing, "missing"),
        ("mxfp4", "1.mlp.experts.down_proj_scales", Transposed, "[3, 128, 8], not [8, 128, 3]"),
        ("modelopt", "1.mlp.experts.2.down_proj.weight_scale_2", Missing, "missing"),
        ("modelopt", "1.mlp.shared_expert.up_proj.weight_scale", HasDtype(Dtype::U8), "U8"),
        ("modelopt", "0.linear_attn.in_proj_qkv.weight", OneRowShort, "shape"),
        ("compressed-floats", "1.linear_attn.out_proj.weight_global_scale", Missing, "missing"),
        ("compressed-integers", "1.linear_attn.in_proj_z.weight_zero_point", Missing, "missing"),
        ("compressed-integers", "2.self_attn.q_proj.weight_g_idx", Missing, "missing"),
        ("compressed-integers", "0.linear_attn.in_proj_z.weight_shape", EndsWith(&[1]), "holds"),
        ("compressed-integers", "0.linear_attn.in_proj_z.weight_packed", Missing, "missing"),
        ("awq", "2.self_attn.o_proj.qzeros", OneRowShort, "shape"),
        ("awq", "2.self_attn.o_proj.qweight", HasDtype(Dtype::F32), "F32, not I32"),
        ("gptq", "2.self_attn.k_proj.scales", Missing, "missing"),
        ("gptq-desc-act", "1.mlp.up_proj.g_idx", EndsWith(&[8, 0, 0, 0]), "there are 8 groups"),
        ("gptq-desc-act", "1.mlp.up_proj.g_idx", EndsWith(&[0xff; 4]), "in group -1"),
        ("gptq-desc-act", "1.mlp.up_proj.g_idx", EndsWith(&[0; 512]), "more than 32 columns"),
    ] {
        let tensor = format!("model.layers.{tensor}");
        run(&damaged(model, &tensor, lie)).fails_with(&[&tensor, cause]);
    }
}

#[test]
fn a_rank_refuses_wrong_values_by_their_matrix() {
    const NAN: &[u8] = &[0xff, 0x7f];
    let cases: [(_, _, _, &[u8], _); 5] = [
        ("gptq", "1.mlp.up_proj", "qzeros", &[0x76], "symmetric"),
        ("awq", "0.mlp.experts.3.down_proj", "scales", NAN, "not a finite number"),
        ("fp8-block", "1.self_attn.q_proj", "weight_scale_inv", NAN, "not a finite number"),
        ("modelopt", "1.mlp.shared_expert.up_proj", "weight_scale", NAN, "not a finite number"),
        ("compressed-floats", "1.linear_attn.out_proj", "weight_global_scale", &[0; 4], "global"),
    ];
    let module = "model.layers.1.mlp.experts.gate_up_proj";
    let copy = damaged("mxfp4", &format!("{module}_scales"), Lie::EndsWith(&[255]));
    let message = same_weights(copy.path(), &dequantized("mxfp4")).unwrap_err().to_string();
    assert!(message.contains(module) && message.contains("not a finite number"), "{message}");
    for (index, (model, module, tensor, end, cause)) in cases.into_iter().enumerate() {
        let module = format!("model.layers.{module}");
        let copy = damaged(model, &format!("{module}.{tensor}"), Lie::EndsWith(end));
        let message = same_weights(copy.path(), &dequantized(model)).unwrap_err().to_string();
        assert!(message.contains(&module) && message.contains(cause), "{message}");
        if index == 0 {
            run(&copy).fails_with(&[&message]);
        }
    }
}

/// The two versions' zero points differ by one, and so would every weight.
#[test]
fn the_wrong_version_of_gptq_is_refused() {
    let copy = tiny().copy_of("gptq");
    let path = copy.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["quantization_config"]["checkpoint_format"] = "gptq_v2".into();
    fs::write(&path, config.to_string()).unwrap();
    run(&copy).fails_with(&["model.layers.0.", "checkpoint_format"]);
}
