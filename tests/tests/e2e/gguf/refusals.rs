//! Files that lie, or that hold what does not run.

use std::fs;
use std::path::PathBuf;

use crynux_launch::models::gguf::GgufModel;

use super::{Edited, LLAMA, MIXTRAL, PARTS, fixtures};

const KEY: &str = "blk.0.attn_k.weight";

#[track_caller]
fn assert_refused(paths: &[PathBuf], causes: &[&str]) {
    let opened = GgufModel::open(paths).and_then(|(model, _)| model.vocabulary);
    let error = opened.err().unwrap_or_else(|| panic!("not refused for {causes:?}")).to_string();
    assert!(causes.iter().all(|cause| error.contains(cause)), "no {causes:?} in {error}");
}

#[track_caller]
fn refuses(file: Edited, causes: &[&str]) {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&path, file.0).unwrap();
    assert_refused(&[path.to_path_buf()], causes);
}

#[test]
fn a_tensor_that_lies_is_named() {
    let (llama, mixtral) = (|| Edited::of(LLAMA), || Edited::of(MIXTRAL));
    refuses(llama().renamed(KEY, "blk.0.attn_x.weight"), &[KEY, "missing"]);
    refuses(llama().renamed(KEY, "blk.0.attn_v.weight"), &["attn_v.weight", "twice"]);
    refuses(llama().renamed("output.weight", "rope_x.weight"), &["rope_x.weight", "no use"]);
    refuses(llama().set(KEY, 4, 16).set(KEY, 12, 32), &[KEY, "[32, 16]", "implies [16, 32]"]);
    refuses(llama().set(KEY, 12, 17), &[KEY, "takes 1088 bytes", "after 1024"]);
    refuses(llama().set(KEY, 12, 0), &[KEY, "cannot store"]);
    refuses(llama().set(KEY, 8, u32::MAX).set(KEY, 16, u32::MAX), &[KEY, "cannot store"]);
    refuses(llama().set(KEY, 0, 5), &[KEY, "5 dimensions"]);
    refuses(llama().set(KEY, 24, 7), &[KEY, "not aligned"]);
    refuses(llama().with_type(KEY, 8), &[KEY, "takes 544 bytes as Q8_0"]);
    refuses(llama().with_type(KEY, 12), &[KEY, "Q4_K cannot store"]);
    refuses(llama().with_value("llama.block_count", 1000), &["blk.1.attn_norm.weight", "missing"]);
    refuses(llama().with_value("llama.attention.head_count_kv", 4), &[KEY, "implies [32, 32]"]);
    refuses(mixtral().with_value("llama.expert_count", 4), &["blk.0.ffn_gate_inp.weight"]);

    let whole = llama().0;
    refuses(Edited(whole[..whole.len() - 100].into()), &["output_norm.weight", "truncated"]);
    refuses(Edited(whole[..1000].into()), &["truncated in its header"]);
}

#[test]
fn what_does_not_run_is_named() {
    let llama = || Edited::of(LLAMA);
    for (id, name) in [(16, "IQ2_XXS"), (21, "IQ3_S"), (40, "NVFP4"), (200, "number 200")] {
        refuses(llama().with_type(KEY, id), &[KEY, name, "IQ4_XS"]);
    }
    refuses(llama().renamed("llama", "mamba"), &["mamba", "qwen35moe"]);
    refuses(llama().renamed("model", "lora!"), &["general.type", "lora!"]);
    refuses(llama().renamed("gpt2", "bert"), &["tokenizer.ggml.model", "bert"]);
    refuses(llama().renamed("gpt-2", "glm-4"), &["tokenizer.ggml.pre", "glm-4"]);
    refuses(llama().write(0, b"GGML"), &["not a GGUF file"]);
    refuses(llama().write(4, &[1]), &["version 1"]);
    refuses(llama().write(4, &[0, 0, 0, 3]), &["big-endian"]);
    refuses(llama().write(8, &[0xff; 8]), &["more than 65536 tensors"]);
    refuses(llama().set("tokenizer.ggml.tokens", 8, u32::MAX), &["items in a list"]);
    refuses(Edited(b"version https://git-lfs.github.com/spec/v1".into()), &["git lfs pull"]);
}

#[test]
fn parts_must_all_be_there_and_in_order() {
    let [first, second, third] = PARTS.map(|name| fixtures().join(name));
    let missing = fixtures().join("missing.gguf");
    assert_refused(&[first.clone(), missing, third.clone()], &["missing.gguf", "it is missing"]);
    assert_refused(&[first.clone(), third, second], &[PARTS[2], "part 3 of 3", "part 2 of 3"]);
    assert_refused(&[first], &["part 1 of 3", "keep their names"]);
}
