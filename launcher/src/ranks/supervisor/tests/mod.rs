mod cards;
mod pixels;
mod process;
mod properties;
mod restarts;
mod verdicts;
mod world;
