//! A snapshot in Prometheus's text format.

use std::fmt::Display;

use super::hardware::CardView;
use super::histogram::Histogram;
use super::snapshot::{Snapshot, State};
use crate::devices::Reading;
use crate::ranks::supervisor::RankState;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) fn render(snapshot: &Snapshot) -> String {
    let mut text = Text::default();
    engine(&mut text, snapshot);
    tasks(&mut text, snapshot);
    cards(&mut text, &snapshot.machine.cards);
    text.0
}

fn engine(text: &mut Text, snapshot: &Snapshot) {
    text.family("build_info", "gauge", "The launcher's version.")
        .sample(&[("version", &snapshot.version)], 1);
    text.family("ready", "gauge", "Whether /ready answers 200.")
        .sample(&[], u8::from(snapshot.ready));
    text.family("restarts_total", "counter", "Restarts of a rank or of the group.")
        .sample(&[], snapshot.restarts);
    let mut serving = text.family("rank_serving", "gauge", "Whether a rank of the plan serves.");
    for rank in snapshot.plan.iter().flat_map(|plan| &plan.ranks) {
        serving.sample(&[("rank", &rank.rank)], u8::from(rank.state == RankState::Serving));
    }
    let mut serving = text.family("replica_serving", "gauge", "Whether a replica serves a model.");
    for (replica, state) in snapshot.replicas.iter().enumerate() {
        serving.sample(&[("replica", &replica)], u8::from(*state == State::Serving));
    }
}

fn tasks(text: &mut Text, snapshot: &Snapshot) {
    let totals = &snapshot.tasks.totals;
    let mut ended = text.family("tasks_total", "counter", "Tasks that have ended.");
    for ((kind, outcome), count) in &totals.ended {
        ended.sample(&[("kind", kind), ("outcome", &outcome.name())], count);
    }
    text.family("tasks_in_flight", "gauge", "Tasks that wait or run.")
        .sample(&[], snapshot.tasks.in_flight);
    let mut refused =
        text.family("requests_refused_total", "counter", "Requests that never became a task.");
    for (status, count) in &totals.refused {
        refused.sample(&[("code", status)], count);
    }
    text.family("prompt_tokens_total", "counter", "Tokens in prompts.")
        .sample(&[], totals.prompt_tokens);
    text.family("generated_tokens_total", "counter", "Tokens generated.")
        .sample(&[], totals.tokens);
    text.family("first_token_seconds", "histogram", "From a task's arrival to its first token.")
        .histogram(&totals.first_token);
    text.family("task_duration_seconds", "histogram", "From a task's arrival to its success.")
        .histogram(&totals.duration);
}

fn cards(text: &mut Text, cards: &[CardView]) {
    let mut gauge = |name, help, value: &dyn Fn(&CardView) -> Option<f64>| {
        let mut family = text.family(name, "gauge", help);
        for card @ CardView { index, uuid, name, .. } in cards {
            if let Some(value) = value(card) {
                family.sample(&[("gpu", index), ("uuid", uuid), ("name", name)], value);
            }
        }
    };
    let read = |value: fn(Reading) -> Option<f64>| move |card: &CardView| value(card.reading?);
    gauge("gpu_selected", "Whether ranks may use the card.", &|card| {
        Some(card.ignored.is_none().into())
    });
    gauge("gpu_answering", "Whether NVML has read the card lately.", &|card| {
        Some(card.reading.is_some().into())
    });
    gauge(
        "gpu_memory_used_bytes",
        "Memory in use by any program.",
        &read(|it| Some(it.used_bytes as f64)),
    );
    gauge("gpu_memory_bytes", "All the card's memory.", &read(|it| Some(it.total_bytes as f64)));
    gauge(
        "gpu_utilization_ratio",
        "The share of time in which a kernel ran.",
        &read(|it| Some(f64::from(it.load_percent?) / 100.0)),
    );
    gauge(
        "gpu_temperature_celsius",
        "The chip's temperature.",
        &read(|it| it.celsius.map(f64::from)),
    );
}

#[derive(Default)]
struct Text(String);

struct Family<'a> {
    text: &'a mut String,
    name: String,
}

type Labels<'a> = &'a [(&'a str, &'a dyn Display)];

impl Text {
    fn family(&mut self, name: &str, kind: &str, help: &str) -> Family<'_> {
        let name = format!("crynux_launch_{name}");
        self.0 += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        Family { text: &mut self.0, name }
    }
}

impl Family<'_> {
    fn sample(&mut self, labels: Labels, value: impl Display) {
        self.line("", labels, value);
    }

    fn histogram(&mut self, histogram: &Histogram) {
        for (bound, count) in histogram.buckets() {
            self.line("_bucket", &[("le", &bound)], count);
        }
        self.line("_bucket", &[("le", &"+Inf")], histogram.count);
        self.line("_sum", &[], histogram.seconds);
        self.line("_count", &[], histogram.count);
    }

    fn line(&mut self, suffix: &str, labels: Labels, value: impl Display) {
        let pair = |(name, value): &(&str, &dyn Display)| {
            let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"");
            format!("{name}=\"{}\"", value.replace('\n', r"\n"))
        };
        let pairs = labels.iter().map(pair).collect::<Vec<_>>().join(",");
        let labels = if pairs.is_empty() { pairs } else { format!("{{{pairs}}}") };
        *self.text += &format!("{}{suffix}{labels} {value}\n", self.name);
    }
}
