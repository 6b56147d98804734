//! The report as one page, with no script and nothing to fetch.

use clap::ValueEnum;

use super::chart::chart;
use super::report::{PhaseStats, Point, ScalingMode, ScalingReport, TimeSplit};
use super::text::percent;

const STYLE: &str = include_str!("report.css");
const PARTS: [&str; 3] = ["compute", "communication", "waiting"];

impl ScalingReport {
    pub fn to_html(&self) -> String {
        let conditions = escape(&self.conditions());
        let advice =
            self.advice().map(|it| format!("<p><strong>{}</strong></p>", escape(&it))).concat();
        let findings: String =
            self.findings().iter().map(|it| format!("<li>{}</li>", escape(it))).collect();
        let [prefill, decode] = [0, 1].map(|phase| chart(&self.points, phase));
        let modes = ScalingMode::value_variants().iter();
        let modes: String =
            modes.map(|mode| format!(r#"<span class="{mode:?}">{mode}</span> "#)).collect();
        let parts = PARTS.map(|part| format!(r#"<span class="{part}">{part}</span> "#)).concat();
        let rates: String = self.points.iter().map(rate_row).collect();
        let splits: String = self.points.iter().flat_map(split_rows).collect();
        format!(
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Scaling of {conditions}</title>
<style>{STYLE}</style>
<h1>Scaling</h1>
<p>{conditions}</p>
{advice}
<ul>{findings}</ul>
<h2>Throughput</h2>
<p class="key">{modes}<span class="ideal">perfect scaling</span></p>
<div class="charts">
<figure><figcaption>Prefill, tokens a second</figcaption>{prefill}</figure>
<figure><figcaption>Decode, tokens a second</figcaption>{decode}</figure>
</div>
<div class="scroll"><table>
<tr><th><th>Tasks<th>Prefill tokens/s<th>Effi&shy;ciency<th>Decode tokens/s<th>Effi&shy;ciency
{rates}</table></div>
<h2>Each rank's time</h2>
<p class="key">{parts}</p>
<div class="scroll"><table>
<tr><th><th>Rank<th>Prefill<th>Decode
{splits}</table></div>
</html>
"#
        )
    }
}

fn rate_row(point: &Point) -> String {
    let cells =
        point.phases().map(|(_, PhaseStats { tokens_per_s, efficiency, likely_cause, .. })| {
            let class = if likely_cause.is_some() { "poor" } else { "" };
            format!(r#"<td>{tokens_per_s:.1}<td class="{class}">{}"#, percent(*efficiency))
        });
    format!("<tr><th>{}<td>{}{}\n", point.name(), point.tasks, cells.concat())
}

fn split_rows(point: &Point) -> impl Iterator<Item = String> {
    (0..point.ranks).map(|rank| {
        let name = if rank == 0 { point.name() } else { String::new() };
        let is_slow = point.straggler.as_ref().is_some_and(|it| it.rank == rank);
        let label = if is_slow { r#"<td class="poor">straggler "# } else { "<td>" };
        let bars = point.phases().map(|(_, stats)| bar(stats.ranks[rank])).concat();
        format!("<tr><th>{name}{label}{rank}{bars}\n")
    })
}

fn bar(split: TimeSplit) -> String {
    let parts = || PARTS.into_iter().zip(split.shares().map(|share| share * 100.0));
    let words =
        Vec::from_iter(parts().map(|(part, share)| format!("{part} {share:.0}%"))).join(", ");
    let pieces = parts()
        .map(|(part, share)| format!(r#"<span class="{part}" style="width:{share:.1}%"></span>"#));
    format!(
        r#"<td><div class="bar" role="img" title="{words}">{}</div>"#,
        String::from_iter(pieces)
    )
}

/// Escapes text between tags. It is not enough for an attribute.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
