//! One phase's throughput over the number of ranks, as SVG.

use clap::ValueEnum;

use super::report::{Point, ScalingMode};

const WIDTH: f64 = 440.0;
const HEIGHT: f64 = 280.0;
/// The plot's edges, which leave room for the axes' labels.
const LEFT: f64 = 60.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 44.0;

/// `phase` is an index into [`Point::phases`]. Every curve starts at the first point.
pub fn chart(points: &[Point], phase: usize) -> String {
    let rate = |point: &Point| point.phases()[phase].1.tokens_per_s;
    let (first, most) = (&points[0], points[points.len() - 1].ranks);
    let ideal = rate(first) * most as f64 / first.ranks as f64;
    let highest = points.iter().map(rate).fold(ideal, f64::max);
    let step = round_step(highest / 5.0);
    let lines = (highest / step).ceil() as usize;
    let x = |ranks: usize| LEFT + (RIGHT - LEFT) * (ranks as f64 - 0.5) / most as f64;
    let y = |rate: f64| BOTTOM - (BOTTOM - TOP) * rate / (step * lines as f64);
    let at = |ranks, rate| format!("{:.1},{:.1}", x(ranks), y(rate));

    let name = first.phases()[phase].0;
    let mut svg = format!(
        r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{name} tokens a second by ranks">"#
    );
    let decimals = (-step.log10()).ceil().max(0.0) as usize;
    for value in (0..=lines).map(|line| step * line as f64) {
        let (y, label) = (y(value), LEFT - 8.0);
        svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
        svg += &format!(r#"<text class="value" x="{label}" y="{y:.1}">{value:.decimals$}</text>"#);
    }
    for same in points.chunk_by(|one, other| one.ranks == other.ranks) {
        let (ranks, y) = (same[0].ranks, BOTTOM + 18.0);
        svg += &format!(r#"<text x="{:.1}" y="{y}">{ranks}</text>"#, x(ranks));
    }
    svg += &format!(r#"<text x="{}" y="{}">ranks</text>"#, (LEFT + RIGHT) / 2.0, HEIGHT - 6.0);
    let start = at(first.ranks, rate(first));
    svg += &format!(r#"<polyline class="ideal" points="{start} {}"/>"#, at(most, ideal));
    for &mode in ScalingMode::value_variants() {
        let own = points[1..].iter().filter(|point| point.mode == mode);
        let corners: Vec<_> = own.map(|point| at(point.ranks, rate(point))).collect();
        svg += &format!(r#"<polyline class="{mode:?}" points="{start} {}"/>"#, corners.join(" "));
    }
    for (index, point) in points.iter().enumerate() {
        let class = if index == 0 { "ideal".into() } else { format!("{:?}", point.mode) };
        let (x, y, name, rate) = (x(point.ranks), y(rate(point)), point.name(), rate(point));
        svg += &format!(
            r#"<circle class="{class}" cx="{x:.1}" cy="{y:.1}" r="4"><title>{name}: {rate:.1}</title></circle>"#
        );
    }
    svg + "</svg>"
}

/// The next 1, 2 or 5 times a power of ten.
fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].map(|it| it * power).into_iter().find(|&it| it >= least).unwrap_or(10.0 * power)
}
