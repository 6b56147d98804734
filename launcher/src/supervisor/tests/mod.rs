mod cards;
mod pixels;
mod process;
mod properties;
mod verdicts;
mod world;
