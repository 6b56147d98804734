//! A chat model on a stand-in rank, whose answer is a hash of the prompt and the seed.

use crynux_tests::injection::Injection;
use crynux_tests::{Launch, Mode};
use serde_json::{Value, json};

use crate::stand_ins::Rig;

/// The model thinks, and never stops thinking, about the message `w9`.
const TEMPLATE: &str = "{% for message in messages %}w1 {{ message.content }} {% endfor %}\
                        {% if messages[-1].content == 'w9' %}<think>\n{% endif %}";

/// Its words from `w10` up stand between an escape character and a space.
pub fn chat_model(injections: &[Injection]) -> Rig {
    let rig = Rig::new(injections);
    let word = |token| if token < 10 { format!("w{token}") } else { format!("ěw{token}Ġ") };
    let vocab: Value = (0..60).map(|token| (word(token), token)).collect();
    // Only BPE is decoded as it streams.
    let words = json!({
        "type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": true,
        "unk_token": "w0", "fuse_unk": true,
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let tokenizer =
        json!({"model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}, "decoder": bytes});
    rig.write("tokenizer.json", tokenizer.to_string());
    rig.write("tokenizer_config.json", json!({"chat_template": TEMPLATE}).to_string());
    rig
}

/// Answers have six tokens, and the context 64.
pub fn chat(rig: &Rig, launcher: Launch) -> Launch {
    let launch = rig.with_stand_ins(launcher.arg("chat").on_cpu(1), Mode::DeviceMap);
    launch.arg(rig.path("")).args(["--max-new-tokens", "6", "--seed", "1"])
}
