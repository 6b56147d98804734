//! Grammars, OpenAI's penalties, `logit_bias` and `min_tokens` on real ranks.

use std::time::Duration;

use crynux_launch::engine::{EngineError, Request, Task, TaskEvent};
use crynux_launch::planner::PlanOptions;
use crynux_launch::text::generation::SamplingParams;
use crynux_launch::text::grammar::{Grammar, json_rule};
use crynux_launch::text::llm::Llm;
use crynux_protocol::description::DType;
use crynux_protocol::job::Token;
use crynux_protocol::plan::Numerics;
use crynux_protocol::step::Logprobs;
use crynux_tests::{CpuGroup, Mode, Tiny};
use serde_json::{Value, json};

const MAX_TOKENS: usize = 100;
/// A byte's token is its value.
const A: Token = b'a' as Token;
const B: Token = b'b' as Token;

#[derive(Debug, PartialEq)]
struct Answer {
    rows: Vec<Vec<Token>>,
    logprobs: Vec<Vec<Logprobs>>,
    digest: Option<[u8; 32]>,
}

struct Rig {
    group: CpuGroup,
    llm: Llm,
}

impl Rig {
    fn new(ranks: usize, mode: Mode, plan: PlanOptions) -> Self {
        let group = CpuGroup::start(ranks, mode, Duration::from_secs(300));
        let model = Tiny::get().model("qwen3");
        let llm = group.open_with(model.to_str().unwrap(), DType::Float32, plan);
        Self { group, llm }
    }

    fn request(&self, seed: u64, lark: Option<&str>, params: SamplingParams) -> Request {
        let max_new_tokens = params.max_new_tokens.or(Some(MAX_TOKENS as i128));
        let params = SamplingParams { seed, max_new_tokens, ..params };
        let prompt = Vec::from_iter((0..70).map(|index| (index * 3 + seed as Token) % 200));
        let mut prepared = self.llm.prepare(prompt.into(), &params).unwrap();
        prepared.grammar = lark
            .map(|lark| Grammar::compile(self.llm.grammar_vocabulary().unwrap(), lark).unwrap());
        (prepared.job.digest, prepared.job.logprobs) = (true, Some(2));
        prepared.take_request()
    }

    fn requests(&self) -> Vec<Request> {
        let schema = json!({
            "type": "object",
            "properties": {
                "name": {"type": "string", "maxLength": 9},
                "size": {"type": "integer", "minimum": 1, "maximum": 99},
            },
            "required": ["name", "size"],
            "additionalProperties": false,
        });
        let object = format!("start: {}", json_rule(&schema).unwrap());
        let drawn = |rows| SamplingParams {
            do_sample: Some(true),
            temperature: Some(1.5),
            num_return_sequences: Some(rows),
            ..Default::default()
        };
        let penalised = |rows| SamplingParams {
            presence_penalty: Some(1.5),
            frequency_penalty: Some(0.5),
            logit_bias: vec![(A, 4.0), (B, -100.0), (b' '.into(), -100.0), (b'\n'.into(), -100.0)],
            min_tokens: Some(90),
            ..drawn(rows)
        };
        vec![
            self.request(0, Some(&object), penalised(3)),
            self.request(1, Some(&object), drawn(1)),
            self.request(2, None, penalised(2)),
            self.request(3, None, drawn(1)),
            self.request(4, Some("start: /[a-h]{95}/"), penalised(2)),
        ]
    }

    fn submit(&self, request: Request) -> Result<Task, EngineError> {
        self.group.engine.submit(&self.llm.model, request)
    }

    fn run(&self, request: Request) -> Result<Answer, EngineError> {
        read(self.submit(request)?)
    }

    fn alone(&self) -> Vec<Answer> {
        self.requests().into_iter().map(|request| self.run(request).unwrap()).collect()
    }

    /// The last rank is killed after the last task's 70th token, whose replay takes several passes.
    fn together(&self, with_a_kill: bool) -> Vec<Answer> {
        let mut requests = self.requests();
        self.run(self.request(
            9,
            None,
            SamplingParams { max_new_tokens: Some(1), ..Default::default() },
        ))
        .unwrap();
        let (ranks, mut tokens) = (self.group.ranks(), 0);
        let victim = self.group.ranks().pop().unwrap();
        requests.last_mut().unwrap().stop_condition = Some(Box::new(move |_| {
            tokens += 1;
            if with_a_kill && tokens == 70 {
                victim.signal(libc::SIGKILL);
            }
            false
        }));
        ranks.iter().for_each(|rank| rank.freeze());
        let tasks = Vec::from_iter(requests.into_iter().map(|it| self.submit(it).unwrap()));
        ranks.iter().for_each(|rank| rank.signal(libc::SIGCONT));
        let answers = tasks.into_iter().map(|task| read(task).unwrap()).collect();
        assert_eq!(self.group.status().restarts, u32::from(with_a_kill));
        answers
    }

    fn text(&self, row: &[Token]) -> String {
        self.llm.tokenizer().unwrap().decode(row).unwrap()
    }

    /// What the answers to [`Self::requests`] must be under any numerics.
    fn check_meaning(&self, answers: &[Answer]) {
        for row in &answers[0].rows {
            let value: Value = serde_json::from_str(&self.text(row)).unwrap();
            assert!(value["name"].as_str().unwrap().chars().count() <= 9, "{value}");
            assert!((1..=99).contains(&value["size"].as_i64().unwrap()), "{value}");
        }
        assert!(answers[2].rows.iter().all(|row| row.len() > 90 && !row.contains(&B)));
        let [one, other] = [0, 1].map(|row| self.text(&answers[4].rows[row]));
        assert!(one != other && one.len() == 95 && one.bytes().all(|it| b"acdefgh".contains(&it)));

        let greedy = |lark, params| {
            let params =
                SamplingParams { do_sample: Some(false), max_new_tokens: Some(9), ..params };
            self.run(self.request(5, lark, params)).map(|answer| answer.rows[0].clone())
        };
        let biased = |bias: &[(Token, f32)]| SamplingParams {
            logit_bias: bias.into(),
            ..Default::default()
        };
        let eos = self.llm.tokenizer().unwrap().eos_token().unwrap();
        let eager = || SamplingParams { min_tokens: Some(2), ..biased(&[(eos, 100.0), (A, 50.0)]) };
        assert_eq!(greedy(None, eager()), Ok(vec![A, A, eos]));
        assert_eq!(greedy(Some("start: /a+/"), eager()), Ok(vec![A, A, eos]));
        assert_eq!(
            greedy(Some("start: /a/"), eager()),
            Ok(vec![A, eos]),
            "the grammar outranks it"
        );
        let banned = greedy(Some("start: /ab/"), biased(&[(B, -100.0)]));
        assert_eq!(banned, Err(EngineError::AllTokensBanned));
        let vocab = self.llm.model.description().vocab;
        let all = Vec::from_iter((0..vocab as Token).map(|token| (token, -100.0)));
        assert_eq!(greedy(None, biased(&all)), Err(EngineError::AllTokensBanned));
        let unknown = EngineError::UnknownBiasToken { token: vocab as Token, vocab };
        assert_eq!(greedy(None, biased(&[(vocab as Token, 1.0)])), Err(unknown));

        // Greedy decoding, done here from the raw logits.
        let (presence, frequency) = (0.75, 0.5);
        let params = SamplingParams {
            do_sample: Some(false),
            repetition_penalty: Some(1.0),
            presence_penalty: Some(presence.into()),
            frequency_penalty: Some(frequency.into()),
            ..Default::default()
        };
        let mut request = self.request(6, Some("start: /[a-h]{40}/"), params);
        request.job.keep_logits = true;
        let completion = self.submit(request).unwrap().wait().unwrap();
        let (row, logits) = (&completion.rows[0], completion.logits.as_chunks::<4>().0);
        for (step, logits) in logits.chunks(vocab).take(40).enumerate() {
            let score = |token: Token| {
                let count = row[..step].iter().filter(|&&it| it == token).count() as f32;
                f32::from_le_bytes(logits[token as usize])
                    - (count * frequency + count.min(1.0) * presence)
            };
            assert_eq!((A..A + 8).max_by(|&a, &b| score(a).total_cmp(&score(b))), Some(row[step]));
        }
    }
}

fn read(mut task: Task) -> Result<Answer, EngineError> {
    let mut logprobs = Vec::new();
    loop {
        match task.next_event() {
            TaskEvent::Logprobs(step) => logprobs.push(step),
            TaskEvent::Ended(outcome) => {
                return outcome.map(|it| Answer {
                    rows: it.rows,
                    logprobs,
                    digest: it.logits_sha256,
                });
            }
            _ => {}
        }
    }
}

fn under(numerics: Numerics) -> PlanOptions {
    PlanOptions { numerics: Some(numerics), context: Some(256), ..Default::default() }
}

#[test]
fn constrained_answers_ignore_ranks_batch_chunks_preemption_and_a_kill() {
    let one = Rig::new(1, Mode::DeviceMap, under(Numerics::Invariant));
    let expected = one.alone();
    one.check_meaning(&expected);
    let chunked = || PlanOptions { chunk_tokens: Some(64), ..under(Numerics::Invariant) };
    assert_eq!(Rig::new(2, Mode::TensorParallel, chunked()).together(true), expected);
    assert_eq!(Rig::new(3, Mode::DeviceMap, chunked()).together(true), expected);

    let tight =
        Rig::new(3, Mode::TensorParallel, PlanOptions { cache_tokens: Some(640), ..chunked() });
    assert_eq!(tight.together(false), expected);
    assert!(tight.group.status().preemptions > 0);
}

#[test]
fn grammars_and_penalties_work_under_reference() {
    let rig = Rig::new(2, Mode::DeviceMap, under(Numerics::Reference));
    let expected = rig.alone();
    rig.check_meaning(&expected);
    assert_eq!(rig.together(true), expected);
}
