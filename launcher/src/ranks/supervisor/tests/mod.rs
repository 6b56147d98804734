mod cards;
mod diagnosis;
mod pixels;
mod process;
mod properties;
mod restarts;
mod simulation;
