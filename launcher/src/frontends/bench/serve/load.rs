//! The options that describe the load.

use clap::value_parser;
use serde::Serialize;

const MAX_TOKENS: i64 = 1 << 22;

#[derive(clap::Args, Clone, Copy, Debug, Serialize)]
pub struct Load {
    /// How many clients send at once. Each waits for its answer before it sends again
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..=4096))]
    pub clients: u32,

    /// How many chats there are in all [default: 4 for each client]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub chats: Option<u32>,

    /// How many requests make a chat. Each reply goes back into the history
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=10_000))]
    pub turns: u32,

    /// The length of a chat's first prompt, with its template and without --system-tokens
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = value_parser!(u32).range(1..=MAX_TOKENS))]
    pub prompt_tokens: u32,

    /// The length of the user's message in each later turn
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u32).range(1..=MAX_TOKENS))]
    pub turn_tokens: u32,

    /// The length of a system message that all chats share
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(0..=MAX_TOKENS))]
    pub system_tokens: u32,

    /// The length of each answer
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u32).range(1..=MAX_TOKENS))]
    pub new_tokens: u32,

    /// The sampling temperature; 0 is greedy
    #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = parse_temperature)]
    pub temperature: f64,

    /// Send the same prompts as another run with this seed, which the server may have cached
    /// [default: random]
    #[arg(long, value_name = "N")]
    pub seed: Option<u32>,
}

impl Load {
    pub(super) fn chats(&self) -> u32 {
        self.chats.unwrap_or(4 * self.clients)
    }
}

fn parse_temperature(text: &str) -> Result<f64, &'static str> {
    let temperature = text.parse().ok().filter(|it| (0.0..=2.0).contains(it));
    temperature.ok_or("it must be a number from 0 to 2")
}
