//! The one API that every front end uses: give it a model and a job, and get tokens back.
//!
//! One thread (`driver`) deals tasks to the groups. A group (`replica`) joins three parts: the
//! `scheduler`, which decides the next step, the supervisor, which keeps the ranks alive, and the
//! hosts, which do as the supervisor says.

mod api;
mod clients;
mod driver;
mod easel;
mod error;
mod model;
mod open_error;
mod pictures;
mod planned;
mod refusals;
mod replica;
mod schedule;
mod scheduler;
mod status;
mod task;
mod trace;
mod transcript;

pub use api::{
    Engine, EngineDevices, EngineEvent, EngineMonitor, EngineOptions, MonitorError, RankProgram,
    Request, Residency, TimelineObserver,
};
pub use error::EngineError;
pub use model::Model;
pub use open_error::OpenError;
pub use pictures::PictureSource;
pub use planned::PlannedModel;
pub use scheduler::{MAX_RUNNING, SchedulerLimits};
pub use status::{RankStatus, Status};
pub use task::{Completion, Finish, StopCondition, Task, TaskEvent};
pub use trace::{TraceError, TraceOption};
