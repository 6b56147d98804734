//! Compares a quantised checkpoint's weights, as a rank packs them, with a plain checkpoint's.

use std::error::Error;
use std::fs;
use std::path::Path;

use crynux_launch::models::ModelConfig;
use crynux_protocol::description::TILE_ROWS;
use crynux_protocol::weights::{Encoding, Strided};
use crynux_quant::{Reader, Row, Tiles};

/// Returns how many weights are quantised, and how many of those stay packed. `dequantized` must
/// have them in float32.
pub fn same_weights(quantized: &Path, dequantized: &Path) -> Result<[u64; 2], Box<dyn Error>> {
    let open = |folder| -> Result<_, Box<dyn Error>> {
        let config = ModelConfig::load(folder)?;
        let checkpoint = config.checkpoint(folder)?;
        let files: Result<Vec<_>, _> =
            checkpoint.files.iter().map(|it| fs::read(&it.path)).collect();
        Ok((config.description, checkpoint, files?))
    };
    let ((model, checkpoint, files), (_, plain, plain_files)) =
        (open(quantized)?, open(dequantized)?);
    let [files, plain_files] =
        [&files, &plain_files].map(|all| Vec::from_iter(all.iter().map(Vec::as_slice)));
    let mut counts = [0; 2];
    for tensor in model.tensors() {
        let Some(encoding @ Encoding::Quantized(_)) = checkpoint.encoded.get(&tensor.id) else {
            continue;
        };
        let depth = model.depth_of(&tensor);
        let rows = tensor.elements() as usize / depth;
        let reader = Reader::open(encoding, depth, &files)?;
        let strides = if model.is_transposed(&tensor) { [1, rows] } else { [depth, 1] };
        let floats = match plain.tensors.get(&tensor.id) {
            Some(&location) => Reader::of_floats(Strided { location, strides }, &plain_files),
            None => Reader::open(&plain.encoded[&tensor.id], depth, &plain_files)?,
        };
        let [values, expected] = [&reader, &floats].map(|reader| {
            let mut values = vec![0.0; rows * depth];
            reader.read_values(0, depth, &mut values);
            values
        });
        for (index, (value, expected)) in values.into_iter().zip(expected).enumerate() {
            if value != expected {
                Err(format!("weight {index} of {:?} is {value}, not {expected}", tensor.id))?;
            }
        }
        counts[0] += tensor.elements();
        if let Some(format) = model.formats.get(tensor.id) {
            if !survives_packing(&reader, Tiles::new(format, depth), rows) {
                Err(format!("packing changes {:?}", tensor.id))?;
            }
            counts[1] += tensor.elements();
        }
    }
    Ok(counts)
}

fn survives_packing(reader: &Reader, tiles: Tiles, rows: usize) -> bool {
    let Reader::Quantized(reader) = reader else { return false };
    let (mut row, mut tile) = (Row::new(tiles.format, tiles.depth), vec![0; tiles.tile_bytes()]);
    let mut unpacked = row.clone();
    (0..rows).all(|number| {
        reader.read(number, &mut row);
        tiles.pack(&row, number % TILE_ROWS, &mut tile);
        tiles.unpack(&tile, number % TILE_ROWS, &mut unpacked);
        unpacked.factor = row.factor;
        unpacked == row
    })
}
