mod cards;
mod process;
mod properties;
mod verdicts;
mod world;
