//! Checks that a quantised checkpoint has exactly the weights of a dequantised one.

use std::error::Error;
use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
struct Args {
    quantized: PathBuf,
    dequantized: PathBuf,
}

fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    let [quantized, packed] = crynux_tests::same_weights(&args.quantized, &args.dequantized)?;
    println!("{quantized} weights are equal, {packed} of them packed");
    if quantized == 0 { Err("no matrix is quantised".into()) } else { Ok(()) }
}
