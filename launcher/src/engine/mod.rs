//! The one API that every front end uses: give it a model and a job, and get tokens back.
//!
//! One thread (`driver`) assigns queued tasks to the groups. A group (`replica`) joins three parts:
//! a `scheduler`, which decides the next step; the supervisor, which keeps the ranks alive; and the
//! hosts, which carry out the supervisor's actions. Results return to each task's handle through
//! `output_processor`.

mod api;
mod driver;
mod error;
mod image_decoding;
mod kv_cache;
mod link_probe;
mod load_failures;
mod masks;
mod model;
mod open_error;
mod output_processor;
mod planned_model;
mod replica;
mod scheduler;
mod status;
mod task;
mod trace;
mod transport_report;

pub use api::{
    Engine, EngineDevices, EngineEvent, EngineMonitor, EngineOptions, MonitorError, RankProgram,
    Request, Residency, TimelineObserver,
};
pub use error::EngineError;
pub use image_decoding::PictureSource;
pub use kv_cache::CacheUsage;
pub use masks::TokenMatcher;
pub use model::Model;
pub use open_error::OpenError;
pub use planned_model::PlannedModel;
pub use scheduler::SchedulerLimits;
pub use status::{RankStatus, ReplayProgress, Status};
pub use task::{Completion, DraftCounts, DraftLogits, Finish, StopCondition, Task, TaskEvent};
pub use trace::{TraceError, TraceOption};
pub use transport_report::{TransportReport, Unusable};
