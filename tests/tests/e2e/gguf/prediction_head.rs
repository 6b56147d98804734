//! Qwen3.5's prediction head. The fixture has its layer, as block 2, and none of its other tensors.

use std::fs;

use crynux_launch::models::gguf::GgufModel;
use crynux_protocol::description::{Part, TensorId};
use crynux_protocol::weights::gguf::Transform;
use crynux_protocol::weights::{Encoding, Weights};

use super::{Edited, fixtures};
use crate::drafters::Answer;

const FILE: &str = "qwen3-5-Q4_0.gguf";

/// Appends the other tensors, with data from the layer's own.
fn with_whole_head(file: Edited) -> Vec<u8> {
    const F32: u32 = 0;
    const Q4_0: u32 = 2;
    let offset_at = |at: usize| u64::from_le_bytes(*file.0[at..].first_chunk().unwrap()) as usize;
    let entries_end = file.after("blk.2.post_attention_norm.weight") + 24;
    let (norm, data_bytes) = (&file.0[file.0.len() - 128..], offset_at(entries_end - 8) + 128);
    let queries = file.0.len() - data_bytes + offset_at(file.after("blk.2.attn_q.weight") + 24);

    let (mut entries, mut data) = (Vec::<u8>::new(), Vec::<u8>::new());
    for (name, sizes, kind, bytes) in [
        ("eh_proj.weight", &[64u64, 32][..], Q4_0, &file.0[queries..][..1152]),
        ("enorm.weight", &[32], F32, norm),
        ("hnorm.weight", &[32], F32, norm),
        ("shared_head_norm.weight", &[32], F32, norm),
        // Its name keeps the data aligned.
        ("padding________________________", &[32], F32, norm),
    ] {
        let name = format!("blk.2.nextn.{name}");
        entries.extend([&(name.len() as u64).to_le_bytes(), name.as_bytes()].concat());
        entries.extend((sizes.len() as u32).to_le_bytes());
        entries.extend(sizes.iter().flat_map(|size| size.to_le_bytes()));
        entries.extend(kind.to_le_bytes());
        entries.extend(((data_bytes + data.len()) as u64).to_le_bytes());
        data.extend(bytes);
    }
    let mut all = [&file.0[..entries_end], &entries, &file.0[entries_end..], &data].concat();
    // The number of tensors.
    all[8] += 5;
    all
}

#[test]
fn a_whole_head_drafts_and_an_incomplete_one_is_left_out() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(FILE);
    fs::write(&path, with_whole_head(Edited::of(FILE))).unwrap();
    let (whole, incomplete) = (Answer::drafted(&path), Answer::of(&fixtures().join(FILE)));
    assert!(whole.warnings().is_empty(), "{}", whole.stderr);
    assert!(matches!(incomplete.warnings()[..], [only] if only.contains("blk.2.nextn.enorm")));
    assert_eq!(whole.report["logits_sha256"], incomplete.report["logits_sha256"]);

    // The converter renames the head's norms before it adds 1 to all that end in `norm.weight`.
    let head = GgufModel::open(&[path]).unwrap().0.head.unwrap().unwrap();
    let Weights::Checkpoint(head) = head.into_drafter(&[]).weights else { panic!() };
    for part in [Part::EmbeddingNorm, Part::HiddenNorm, Part::FinalNorm] {
        let Encoding::Gguf(norm) = head.encoded[&TensorId::weight(None, part)] else { panic!() };
        assert_eq!(norm.transform, Some(Transform::PlusOne));
    }
}
