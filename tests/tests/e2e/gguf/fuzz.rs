//! Damages headers at random. Each is refused, or else all that it describes can be read.

use std::path::PathBuf;
use std::{env, fs, panic, slice};

use crynux_launch::models::gguf::GgufModel;
use crynux_launch::text::prompt::Tokenizer;
use crynux_quant::Reader;
use crynux_tests::Random;

use super::{Edited, LLAMA, MIXTRAL};

/// How many files to try, in place of the usual number.
const CASES: &str = "CRYNUX_TESTS_FUZZ_CASES";
const FILES: [&str; 12] = [
    LLAMA,
    MIXTRAL,
    "gemma3-Q4_K_S.gguf",
    "gemma4-moe-Q4_0.gguf",
    "glm4-moe-Q4_0.gguf",
    "gpt-oss-MXFP4_MOE.gguf",
    "gpt2-Q8_0.gguf",
    "qwen3-next-Q4_0.gguf",
    "phi3-long-Q4_K_S.gguf",
    "qwen3-5-Q4_0.gguf",
    "qwen3-5-moe-Q4_K_S.gguf",
    "vocabulary-sentencepiece.gguf",
];
const NUMBERS: [u64; 12] = [0, 1, 2, 3, 4, 8, 32, 64, 1024, 1 << 22, (1 << 32) - 1, u64::MAX];

/// The positions after the keys and the tensors' names, where the numbers are.
fn name_ends(file: &[u8]) -> Vec<usize> {
    let end_of_name = |start: usize| {
        let length = u64::from_le_bytes(*file[start..].first_chunk()?);
        let name = file.get(start + 8..)?.get(..length.try_into().ok()?)?;
        let is_name = name.len() > 4 && name.contains(&b'.') && name.is_ascii();
        is_name.then_some(start + 8 + name.len())
    };
    (0..file.len().min(1 << 14)).filter_map(end_of_name).collect()
}

fn damage(mut file: Edited, ends: &[usize], random: &mut Random) -> Edited {
    for _ in 0..=random.below(2) {
        let (end, anywhere) = (ends[random.below(ends.len())], random.below(ends[ends.len() - 1]));
        let number = NUMBERS[random.below(NUMBERS.len())].to_le_bytes();
        file = match random.below(8) {
            0 => file.write(anywhere, &[random.word() as u8]),
            1 => file.write(anywhere, &number),
            2 => Edited([&file.0[..anywhere], &file.0[anywhere + 1..]].concat()),
            // The key goes missing.
            3 => file.write(end - 1, b"?"),
            4 => file.write(end + 4 * random.below(8), &number[..4]),
            _ => file.write(end + 4, &number[..4]),
        };
    }
    if random.below(16) == 0 {
        file.0.truncate(random.below(file.0.len()));
    }
    file
}

/// Reads the last row of each tensor as a rank would, and uses the tokenizer.
fn is_accepted(path: &PathBuf, file: &[u8]) -> bool {
    let Ok((model, checkpoint)) = GgufModel::open(slice::from_ref(path)) else { return false };
    let (description, files) = (&model.config.description, [file]);
    for tensor in description.tensors() {
        let (depth, elements) = (description.depth_of(&tensor), tensor.shape.iter().product());
        if let Some(location) = checkpoint.tensors.get(&tensor.id) {
            let bytes = location.dtype.bytes().strict_mul(elements);
            assert!(location.offset as usize + bytes <= file.len());
        } else {
            let reader = Reader::open(&checkpoint.encoded[&tensor.id], depth, &files).unwrap();
            reader.read_values(elements / depth - 1, depth, &mut vec![0.0; depth]);
        }
    }
    if let Ok(Ok(tokenizer)) = model.vocabulary.map(|it| Tokenizer::of_gguf(&it, path)) {
        let tokens = tokenizer.encode("<|start|>Näme a river.").unwrap().with_special;
        assert!(tokens.iter().all(|&token| (token as usize) < description.vocab));
        tokenizer.decode(&tokens).unwrap();
    }
    true
}

#[test]
fn no_header_panics_or_leads_outside_its_file() {
    let cases = env::var(CASES).map_or(1000, |cases| cases.parse().unwrap());
    let originals = FILES.map(Edited::of).map(|file| (name_ends(&file.0), file));
    let folder = tempfile::tempdir().unwrap();
    let (path, mut accepted) = (folder.path().join("damaged.gguf"), 0);
    for seed in 0..cases {
        let (ends, original) = &originals[seed % originals.len()];
        let file = damage(original.clone(), ends, &mut Random(seed as u64)).0;
        fs::write(&path, &file).unwrap();
        let outcome = panic::catch_unwind(|| is_accepted(&path, &file));
        accepted += usize::from(outcome.unwrap_or_else(|_| panic!("seed {seed}")));
    }
    println!("{accepted} of {cases} were accepted");
    assert!((cases / 20..cases / 2).contains(&accepted));
}
