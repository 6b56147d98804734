//! The one API that every front end uses: give it a model and a job, and get tokens back.
//!
//! One thread (`driver`) joins three parts: the `scheduler`, which decides the next step, the
//! supervisor, which keeps the ranks alive, and the host, which does as the supervisor says.

mod api;
mod driver;
mod easel;
mod error;
mod model;
mod schedule;
mod scheduler;
mod seating;
mod task;
mod transcript;

pub use api::{Engine, EngineOptions, RankStatus, Status, Unanswered, Watcher, parse_seconds};
pub use error::EngineError;
pub use model::Model;
pub use scheduler::Shape;
pub use seating::Seating;
pub use task::{Completion, Enough, Finish, Task, TaskEvent};
