//! Tables of text, for a terminal or as Markdown. The first row has the titles, if there are any.

pub type Rows = Vec<Vec<String>>;

pub fn with_header(titles: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Rows {
    [titles.iter().map(ToString::to_string).collect()].into_iter().chain(rows).collect()
}

pub fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or("?".into(), |value| value.to_string())
}

/// The text has no final newline.
pub fn aligned(rows: Rows) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let padded = |(column, cell)| format!("{cell:0$}  ", width(column).unwrap_or(0));
    let line =
        |row: &'_ Vec<String>| row.iter().cloned().enumerate().map(padded).collect::<String>();
    Vec::from_iter(rows.iter().map(|row| line(row).trim_end().to_owned())).join("\n")
}

/// The text has no final newline.
pub fn markdown(rows: Rows) -> String {
    let line = |row: &Vec<String>| {
        format!("| {} |", Vec::from_iter(row.iter().map(|cell| markdown_text(cell))).join(" | "))
    };
    let mut lines = Vec::from_iter(rows.iter().map(line));
    lines.insert(1, format!("|{}", "---|".repeat(rows[0].len())));
    lines.join("\n")
}

/// Text that stays text in the middle of a line of Markdown.
pub fn markdown_text(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '~' => format!("\\{c}"),
        _ if c.is_control() => " ".into(),
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}
