//! Decodes GIF. An animation gives its first frame.

use gif::{DecodeOptions, Decoder, DecodingError, Frame};

use super::{Cause, Format, Header};
use crate::text::vision_input::{DecodeMode, Size};

pub const FORMAT: Format = Format { name: "GIF", header, decode };

const WHITE: [u8; 3] = [u8::MAX; 3];

/// Reads up to the first frame's pixels.
fn open(bytes: &[u8], options: DecodeOptions) -> Result<(Decoder<&[u8]>, Frame<'static>), Cause> {
    let mut decoder = options.read_info(bytes).map_err(cause)?;
    let frame = decoder.next_frame_info().map_err(cause)?.ok_or("it has no frame")?.clone();
    Ok((decoder, frame))
}

fn cause(error: DecodingError) -> Cause {
    error.to_string()
}

fn header(bytes: &[u8]) -> Result<Header<'_>, Cause> {
    let mut options = DecodeOptions::new();
    options.skip_frame_decoding(true);
    let (mut decoder, frame) = open(bytes, options)?;
    let end = |start: u16, length: u16| usize::from(start) + usize::from(length);
    let size = Size {
        height: end(frame.top, frame.height).max(decoder.height().into()),
        width: end(frame.left, frame.width).max(decoder.width().into()),
    };
    let stock_difference = if (size.height, size.width) != (frame.height.into(), frame.width.into())
    {
        Some("the stock worker may decode a GIF differently when its frame does not fill it")
    } else if frame.transparent.is_some() && background(&decoder).is_none() {
        Some("the stock worker may decode a transparent GIF differently when it has no background")
    } else if !matches!(decoder.next_frame_info(), Ok(None)) {
        Some("the stock worker cannot take a GIF that is animated or has a damaged end")
    } else {
        None
    };
    Ok(Header { size, exif: None, stock_difference })
}

fn background(decoder: &Decoder<&[u8]>) -> Option<[u8; 3]> {
    decoder.global_palette()?.as_chunks().0.get(decoder.bg_color()?).copied()
}

fn decode(bytes: &[u8], size: Size, mode: DecodeMode) -> Result<Vec<u8>, Cause> {
    let (mut decoder, frame) = open(bytes, DecodeOptions::new())?;
    let mut palette = decoder.palette().map_err(cause)?.as_chunks::<3>().0.to_vec();
    // torchvision fills transparent pixels with the background colour.
    let fill = if mode == DecodeMode::Stock { background(&decoder) } else { Some(WHITE) };
    if let Some((index, colour)) = frame.transparent.zip(fill) {
        palette.resize(palette.len().max(usize::from(index) + 1), [0; 3]);
        palette[usize::from(index)] = colour;
    }
    let mut indices = vec![0; decoder.buffer_size()];
    if indices.is_empty() {
        return Err("its frame has no pixels".into());
    }
    decoder.read_into_buffer(&mut indices).map_err(cause)?;

    let blank = palette.get(usize::from(frame.transparent.unwrap_or(0)));
    let mut canvas = vec![blank.copied().unwrap_or_default(); size.pixels()];
    let rows = canvas.chunks_exact_mut(size.width).skip(frame.top.into());
    for (row, indices) in rows.zip(indices.chunks_exact(frame.width.into())) {
        for (pixel, &index) in row[frame.left.into()..].iter_mut().zip(indices) {
            *pixel = match palette.get(usize::from(index)) {
                Some(&colour) => colour,
                None if Some(index) == frame.transparent => [0; 3],
                None => return Err("it uses a colour that its palette lacks".into()),
            };
        }
    }
    Ok(canvas.into_flattened())
}
