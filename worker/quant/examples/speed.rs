//! Prints one thread's speed at each format's matmul, and at quantising. Each is its best round.

use std::hint::black_box;
use std::time::Instant;

use crynux_protocol::description::{Format, Part, Quantize, TILE_ROWS};
use crynux_quant::cpu::{Kernel, TILE_TOKENS};
use crynux_quant::random::{SAMPLE_FORMATS, fill};
use crynux_quant::{Row, Tiles, quantize};

const DEPTH: usize = 2048;
const ROWS: usize = 128;
const TOKENS: [usize; 6] = [1, 2, 4, 16, 64, 256];

fn main() {
    let values = Vec::from_iter((0..256 * DEPTH).map(|index| (index as f32).powi(2).sin()));
    println!(
        "billions of multiply-adds a second for {TOKENS:?} tokens, from the processor's cache"
    );
    for format in SAMPLE_FORMATS {
        let rates = TOKENS.map(|tokens| matmul(format, &values[..tokens * DEPTH]));
        println!("{rates:5.1?} {:?} {:?}", format.codes, format.groups);
    }
    for kind in [Quantize::Int8, Quantize::Int4] {
        let format = kind.format(Part::Down, DEPTH).expect("every kind quantises this part");
        let (tiles, mut row) = (Tiles::new(format, DEPTH), Row::new(format, DEPTH));
        let mut tile = vec![0; tiles.tile_bytes()];
        let rate = best_rate(TILE_ROWS * DEPTH, || {
            for (index, values) in values.chunks(DEPTH).take(TILE_ROWS).enumerate() {
                quantize(values, &mut row);
                tiles.pack(&row, index, black_box(&mut tile));
            }
        });
        println!("{kind:?} quantises and packs {rate:.2} billion weights a second");
    }
}

fn matmul(format: Format, values: &[f32]) -> f64 {
    let (tiles, mut row) = (Tiles::new(format, DEPTH), Row::new(format, DEPTH));
    let mut tile = vec![0; tiles.tile_bytes()];
    for index in 0..TILE_ROWS {
        fill(&mut row, index as u64);
        tiles.pack(&row, index, &mut tile);
    }
    let (bytes, kernel) = (tile.repeat(ROWS / TILE_ROWS), Kernel::new(tiles, true));
    let inputs = Vec::from_iter(values.chunks(TILE_TOKENS * DEPTH).map(|it| kernel.inputs(it)));
    best_rate(ROWS * values.len(), || {
        let mut sums = vec![0.0; values.len() / DEPTH * ROWS];
        kernel.multiply(&bytes, &[1.0; ROWS], &inputs, black_box(&mut sums), ROWS);
    })
}

/// In billions a second.
fn best_rate(count: usize, mut work: impl FnMut()) -> f64 {
    let rates = (0..20).map(|_| {
        let start = Instant::now();
        work();
        count as f64 / start.elapsed().as_secs_f64() / 1e9
    });
    rates.fold(0.0, f64::max)
}
