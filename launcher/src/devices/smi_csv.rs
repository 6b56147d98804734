//! Another machine's cards, from a saved `nvidia-smi --query-gpu` table.
//!
//! Columns are found by their titles, so the table may have been through a spreadsheet or a chat
//! window, and may have other columns too.

use std::path::Path;

use super::card::{Card, CardState};
use crate::util::text_file::{self, TextError};

const MAX_BYTES: u64 = 1 << 20;
const MAX_CARDS: usize = 256;
const SEPARATORS: [char; 3] = [',', ';', '\t'];
/// The columns of a Crynux node's query, assumed for a table saved with `noheader`.
const QUERY: &str = "index,uuid,name,utilization.gpu,memory.used,memory.total";

#[derive(Debug, thiserror::Error)]
pub enum CsvError {
    #[error("{0}")]
    Text(TextError),
    #[error("it lists no GPU; save the output of `nvidia-smi --query-gpu={QUERY} --format=csv`")]
    NoCards,
    #[error(
        "it has no {0} column; save the output of `nvidia-smi --query-gpu={QUERY} --format=csv`"
    )]
    NoColumn(&'static str),
    #[error("it lists more than {MAX_CARDS} GPUs")]
    TooMany,
    #[error("line {line} {problem}")]
    Row { line: usize, problem: String },
}

pub(super) fn read(path: &Path) -> Result<Vec<Card>, CsvError> {
    parse(&text_file::read_argument(path, MAX_BYTES).map_err(CsvError::Text)?)
}

fn parse(text: &str) -> Result<Vec<Card>, CsvError> {
    let text = text.replace("\r\n", "\n").replace('\u{a0}', " ");
    let mut columns = None;
    let mut cards: Vec<Card> = Vec::new();
    for (line, row) in (1..).zip(text.split(['\n', '\r'])) {
        let is_blank =
            row.chars().all(|c| c.is_whitespace() || SEPARATORS.contains(&c) || c == '"');
        if is_blank || row.starts_with('#') || row.starts_with("```") {
            continue;
        }
        if columns.is_none() {
            columns = Columns::of_header(row)?;
            if columns.is_some() {
                continue;
            }
            columns = Columns::of_bare_row(row)?;
        }
        // Whatever precedes the table is a title or the command that printed it.
        let Some(columns) = &columns else { continue };
        let card =
            columns.card(row, cards.len()).map_err(|problem| CsvError::Row { line, problem })?;
        if cards.iter().any(|other| other.index == card.index || other.uuid == card.uuid) {
            let problem = "repeats an index or a UUID; list each card of one machine once".into();
            return Err(CsvError::Row { line, problem });
        } else if cards.len() == MAX_CARDS {
            return Err(CsvError::TooMany);
        }
        cards.push(card);
    }
    if cards.is_empty() { Err(CsvError::NoCards) } else { Ok(cards) }
}

/// Which field of a row holds what.
struct Columns {
    separator: char,
    width: usize,
    index: Option<usize>,
    uuid: usize,
    name: usize,
    total: usize,
    used: Option<usize>,
    free: Option<usize>,
    capability: Option<usize>,
}

impl Columns {
    fn of_header(row: &str) -> Result<Option<Columns>, CsvError> {
        // The command line names the same columns.
        if row.contains("--query-gpu") {
            return Ok(None);
        }
        for separator in SEPARATORS {
            let titles: Vec<String> =
                fields(row, separator).iter().map(|it| normalise_title(it)).collect();
            let find = |title: &str| titles.iter().position(|it| it == &normalise_title(title));
            if ["index", "uuid", "name", "memory.total"].into_iter().filter_map(find).count() < 2 {
                continue;
            }
            let need = |title| find(title).ok_or(CsvError::NoColumn(title));
            return Ok(Some(Columns {
                separator,
                width: titles.len(),
                index: find("index"),
                uuid: need("uuid")?,
                name: need("name")?,
                total: need("memory.total")?,
                used: find("memory.used"),
                free: find("memory.free"),
                capability: find("compute_cap"),
            }));
        }
        Ok(None)
    }

    fn of_bare_row(row: &str) -> Result<Option<Columns>, CsvError> {
        match &fields(row, ',')[..] {
            [_, uuid, _, _, _, _] if uuid.starts_with("GPU-") => Columns::of_header(QUERY),
            _ => Ok(None),
        }
    }

    fn card(&self, row: &str, position: usize) -> Result<Card, String> {
        let fields = fields(row, self.separator);
        if fields.iter().skip(self.width).any(|extra| !extra.is_empty()) {
            return Err(format!("has {} fields, but the header has {}", fields.len(), self.width));
        }
        let text = |column: usize, title: &str| {
            match fields.get(column).filter(|field| !field.is_empty()) {
                None => Err(format!("has no {title}")),
                // An invisible character in a name would put the card in a group of its own.
                Some(field) if field.contains(char::is_control) => {
                    Err(format!("has a control character in its {title}, {field:?}; remove it"))
                }
                Some(field) => Ok(field),
            }
        };
        let (uuid, name) = (text(self.uuid, "uuid")?.clone(), text(self.name, "name")?.clone());
        let mib = |column, title| {
            let field = text(column, title)?;
            let problem = || format!("has {field:?} for {title}; write whole MiB, as in 24564 MiB");
            parse_mib(field).map(u64::from).ok_or_else(problem)
        };
        let total_mib = mib(self.total, "memory.total")?;
        let free_mib = match (self.free, self.used) {
            (Some(free), _) => mib(free, "memory.free")?,
            (None, Some(used)) => total_mib.saturating_sub(mib(used, "memory.used")?),
            (None, None) => total_mib,
        };
        let index = match self.index {
            Some(column) => {
                parse_integer(text(column, "index")?).ok_or("has an index that is not a number")?
            }
            None => position as u32,
        };
        // nvidia-smi puts what it does not know in brackets.
        let capability = self.capability.and_then(|column| fields.get(column));
        let architecture =
            capability.filter(|it| !it.is_empty() && !it.starts_with('[')).map(|it| {
                let version =
                    it.replace(',', ".").parse::<f64>().ok().filter(|it| (1.0..100.0).contains(it));
                let problem = || format!("has {it:?} for compute_cap; write a version, as in 8.6");
                version.map(|version| (version * 10.0).round() as u32).ok_or_else(problem)
            });
        let architecture = architecture.transpose()?;
        Ok(Card { index, uuid, name, total_mib, free_mib, architecture, state: CardState::Usable })
    }
}

/// Splits at the separators that stand outside quotes, and trims.
fn fields(row: &str, separator: char) -> Vec<String> {
    let mut quoted = false;
    let splits = |c: char| {
        quoted ^= c == '"';
        c == separator && !quoted
    };
    row.split(splits).map(|field| field.trim().trim_matches('"').trim().to_owned()).collect()
}

/// Makes `memory.total [MiB]` and `Memory Total` the same title.
fn normalise_title(title: &str) -> String {
    let letters = title.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphabetic(), "");
    letters.trim_end_matches("mib").to_owned()
}

/// A measurement without digits, such as `[N/A]`, is zero to a Crynux node.
fn parse_mib(field: &str) -> Option<u32> {
    if !field.contains(|c: char| c.is_ascii_digit()) {
        return Some(0);
    }
    parse_integer(field.to_ascii_lowercase().trim_end_matches("mib").trim_end())
}

fn parse_integer(number: &str) -> Option<u32> {
    number.strip_suffix(".0").or(number.strip_suffix(".00")).unwrap_or(number).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str =
        "index, uuid, name, utilization.gpu [%], memory.used [MiB], memory.total [MiB]\n";
    const ROWS: &str = "0, GPU-0a, RTX 4090, 3 %, 564 MiB, 24564 MiB\n\
                        1, GPU-1a, RTX 4090, [N/A], [N/A], 24564 MiB\n";

    #[test]
    fn the_table_is_read_however_it_was_saved() {
        let mut expected = Card::examples(&[("RTX 4090", 24564); 2]);
        expected[0].free_mib = 24000;
        let table = format!("{HEADER}{ROWS}");
        let each_line = |change: fn(&str) -> String| {
            table.lines().map(|line| change(line) + "\n").collect::<String>()
        };
        for text in [
            table.clone(),
            ROWS.into(),
            table.replace('\n', "\r\n\r\n"),
            table.replace('\n', "\r"),
            table.replace(',', ";"),
            table.replace(", ", "\t"),
            table.replace(' ', "\u{a0}"),
            table.replace(" MiB", ""),
            table.replace("564 MiB", "564.0"),
            format!("```csv\n$ nvidia-smi --query-gpu={QUERY} --format=csv\n{table},,,,,\n```"),
            each_line(|line| format!("\"{}\",", line.replace(',', "\",\""))),
            each_line(|line| line.rsplit(',').collect::<Vec<_>>().join(",")),
        ] {
            assert_eq!(parse(&text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_malformed_table_is_refused_with_its_line_number() {
        for (text, cause) in [
            (String::new(), "lists no GPU"),
            (HEADER.into(), "lists no GPU"),
            ("index, uuid, name\n0, GPU-0a, A".into(), "no memory.total column"),
            (format!("{HEADER}0, GPU-0a, A, 0 %"), "line 2 has no memory.total"),
            (format!("{HEADER}0, GPU-0a, A, 0 %, 0, 24 GiB"), "line 2 has \"24 GiB\""),
            (format!("{HEADER}0, GPU-0a, A, 0 %, 0, 24,564"), "line 2 has 7 fields"),
            (format!("{HEADER}0, GPU-0a, A, 0 %, 0, 24.000"), "line 2 has \"24.000\""),
            (format!("{HEADER}0, GPU-0a, A\0, 0 %, 0, 1"), "line 2 has a control character"),
            (format!("{HEADER}{ROWS}{ROWS}"), "line 4 repeats"),
        ] {
            let error = parse(&text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
