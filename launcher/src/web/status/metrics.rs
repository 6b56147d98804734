//! The Prometheus metrics that `/metrics` serves.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{Atomic, ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use super::Routing;
use super::hardware::CardView;
use super::snapshot::{Snapshot, State};
use crate::engine::CacheUsage;
use crate::ranks::supervisor::RankState;

pub(super) const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

/// The buckets' upper bounds, in seconds: from a GPU's first token to a long answer on a CPU.
const BUCKETS: [f64; 15] =
    [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, 500.0];

type Labels = Vec<(&'static str, String)>;

/// The counters and histograms that tasks update. Clones share their values.
#[derive(Clone, Debug)]
pub(super) struct TaskMetrics {
    ended: Family<Labels, Counter>,
    refused: Family<Labels, Counter>,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub first_token_seconds: Histogram,
    /// Only tasks that succeeded are observed.
    pub duration_seconds: Histogram,
}

impl TaskMetrics {
    pub fn new() -> Self {
        Self {
            ended: Family::default(),
            refused: Family::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            generated_tokens: Counter::default(),
            first_token_seconds: Histogram::new(BUCKETS),
            duration_seconds: Histogram::new(BUCKETS),
        }
    }

    /// The model is not a label, since a node meets any number of models.
    pub fn ended(&self, kind: &str, outcome: &str) -> Counter {
        self.ended.get_or_create_owned(&vec![("kind", kind.into()), ("outcome", outcome.into())])
    }

    pub fn refused(&self, http_status: u16) -> Counter {
        self.refused.get_or_create_owned(&vec![("code", http_status.to_string())])
    }
}

/// Each scrape gets a new registry, so that a rank or a reading that is gone leaves no series.
pub(super) fn render(snapshot: &Snapshot) -> String {
    let mut registry = Registry::with_prefix("crynux_launch");
    register_engine(&mut registry, snapshot);
    register_tasks(&mut registry, snapshot);
    register_cache(&mut registry, snapshot);
    snapshot.routing.iter().for_each(|routing| register_routing(&mut registry, routing));
    register_cards(&mut registry, &snapshot.machine.cards);
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

// The encoder appends `_total` to a counter's name, `_info` to an info's, and a full stop to help.

fn register_engine(registry: &mut Registry, snapshot: &Snapshot) {
    let Snapshot { version, ready, restarts, plan, other_plans, replicas, .. } = snapshot;
    registry.register("build", "The launcher's version", Info::new([("version", *version)]));
    registry.register("ready", "Whether /ready answers 200", ConstGauge::new(u64::from(*ready)));
    registry.register(
        "restarts",
        "Restarts of a rank or of the group",
        ConstCounter::new(*restarts),
    );

    let ranks = plan.iter().chain(other_plans).flat_map(|plan| &plan.ranks).map(|rank| {
        (vec![("rank", rank.rank.to_string())], u64::from(rank.state == RankState::Serving))
    });
    registry.register("rank_serving", "Whether a rank serves", gauges(ranks));
    let replicas = replicas.iter().enumerate().map(|(replica, &state)| {
        (vec![("replica", replica.to_string())], u64::from(state == State::Serving))
    });
    registry.register("replica_serving", "Whether a replica serves a model", gauges(replicas));
}

fn register_tasks(registry: &mut Registry, snapshot: &Snapshot) {
    let tasks = snapshot.tasks.metrics.clone();
    let in_flight = ConstGauge::new(snapshot.tasks.in_flight);
    registry.register("tasks", "Tasks that have ended", tasks.ended);
    registry.register("tasks_in_flight", "Tasks that wait or run", in_flight);
    registry.register("requests_refused", "Requests that never became a task", tasks.refused);
    registry.register("prompt_tokens", "Tokens in prompts", tasks.prompt_tokens);
    registry.register(
        "cached_prompt_tokens",
        "Prompt tokens from the prefix cache",
        tasks.cached_tokens,
    );
    registry.register("generated_tokens", "Tokens generated", tasks.generated_tokens);
    let drafted = ConstCounter::new(snapshot.drafts.drafted_tokens);
    registry.register("drafted_tokens", "Drafted tokens that a pass checked", drafted);
    let accepted = ConstCounter::new(snapshot.drafts.accepted_tokens);
    registry.register("accepted_tokens", "Drafted tokens that were right", accepted);
    let help = "From a task's arrival to its first token";
    registry.register("first_token_seconds", help, tasks.first_token_seconds);
    let help = "From a task's arrival to its success";
    registry.register("task_duration_seconds", help, tasks.duration_seconds);
}

fn register_cache(registry: &mut Registry, snapshot: &Snapshot) {
    let preemptions = ConstCounter::new(snapshot.preemptions);
    registry.register("preemptions", "Times that a task gave way in a full KV cache", preemptions);
    let Some(CacheUsage { capacity, in_use, evictable }) = snapshot.cache else { return };
    let states =
        [("in_use", in_use), ("evictable", evictable), ("free", capacity - in_use - evictable)];
    let tokens =
        states.into_iter().map(|(state, tokens)| (vec![("state", state.into())], tokens as u64));
    registry.register(
        "kv_cache_tokens",
        "The KV cache's tokens, by who holds them",
        gauges(tokens),
    );
}

fn register_routing(registry: &mut Registry, routing: &Routing) {
    if let Some(share) = routing.native_share() {
        let help = "The share of the latest tasks that ran natively";
        registry.register("native_tasks_ratio", help, ConstGauge::new(share));
    }
    if let Some(speed_up) = routing.speed_up {
        let help = "The stock worker's time for those tasks over ours";
        registry.register("native_speed_up_ratio", help, ConstGauge::new(speed_up));
    }
}

fn register_cards(registry: &mut Registry, cards: &[CardView]) {
    let selected = per_card(cards, |card| Some(u64::from(card.ignored.is_none())));
    registry.register("gpu_selected", "Whether ranks may use the card", selected);
    let answering = per_card(cards, |card| Some(u64::from(card.reading.is_some())));
    registry.register("gpu_answering", "Whether NVML has read the card lately", answering);
    let used = per_card(cards, |card| Some(card.reading?.used_bytes));
    registry.register("gpu_memory_used_bytes", "Memory in use by any program", used);
    let total = per_card(cards, |card| Some(card.reading?.total_bytes));
    registry.register("gpu_memory_bytes", "All the card's memory", total);
    let load = per_card(cards, |card| Some(f64::from(card.reading?.load_percent?) / 100.0));
    registry.register("gpu_utilization_ratio", "The share of time in which a kernel ran", load);
    let celsius = per_card(cards, |card| card.reading?.celsius.map(u64::from));
    registry.register("gpu_temperature_celsius", "The chip's temperature", celsius);
}

type Gauges<N> = Family<Labels, Gauge<N, AtomicU64>>;

/// A card for which `value` is `None` gets no series.
fn per_card<N>(cards: &[CardView], value: fn(&CardView) -> Option<N>) -> Gauges<N>
where
    AtomicU64: Atomic<N>,
{
    gauges(cards.iter().filter_map(|card @ CardView { index, uuid, name, .. }| {
        let labels =
            vec![("gpu", index.to_string()), ("uuid", uuid.clone()), ("name", name.clone())];
        Some((labels, value(card)?))
    }))
}

fn gauges<N>(samples: impl Iterator<Item = (Labels, N)>) -> Gauges<N>
where
    AtomicU64: Atomic<N>,
{
    let family = Gauges::default();
    for (labels, value) in samples {
        family.get_or_create(&labels).set(value);
    }
    family
}
