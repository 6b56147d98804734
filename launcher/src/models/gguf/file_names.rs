//! What GGUF files' names say: which are parts of one model, and how each model is quantised.

const EXTENSION: &str = ".gguf";
/// As in `-00001-of-00003`.
const PART_SUFFIX_BYTES: usize = 15;
/// More parts than this are not looked for.
const MAX_PARTS: usize = 1 << 10;

pub fn is_gguf(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(EXTENSION)
}

/// The name without its extension and part, with the part's index and the number of parts.
fn split(name: &str) -> (&str, Option<(usize, usize)>) {
    let stem = if is_gguf(name) { &name[..name.len() - EXTENSION.len()] } else { name };
    let part = || {
        let (model, suffix) = stem.split_at_checked(stem.len().checked_sub(PART_SUFFIX_BYTES)?)?;
        let (number, count) = suffix.strip_prefix('-')?.split_once("-of-")?;
        let parse = |digits: &str| digits.parse::<usize>().ok().filter(|_| digits.len() == 5);
        let (index, count) = (parse(number)?.checked_sub(1)?, parse(count)?);
        (is_gguf(name) && index < count && count <= MAX_PARTS).then_some((model, (index, count)))
    };
    part().map_or((stem, None), |(model, part)| (model, Some(part)))
}

/// All the files of the model that this file is a part of, in order.
pub fn parts(name: &str) -> Vec<String> {
    let (model, Some((_, count))) = split(name) else { return vec![name.into()] };
    let extension = &name[name.len() - EXTENSION.len()..];
    (1..=count).map(|part| format!("{model}-{part:05}-of-{count:05}{extension}")).collect()
}

/// The first file of each language model among these files. Vision towers, importance matrices and
/// draft layers are stored as GGUF too.
pub fn models<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let is_model = |name: &&String| {
        let file = name.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        let is_other = file.contains("mmproj")
            || ["imatrix", "mtp-", "."].iter().any(|start| file.starts_with(start))
            || file.ends_with("imatrix.gguf") && tag(name).is_none();
        is_gguf(name) && !is_other
    };
    let mut first = Vec::from_iter(names.into_iter().filter(is_model).map(|it| first_part(it)));
    first.sort();
    first.dedup();
    first
}

pub fn first_part(name: &str) -> String {
    parts(name).swap_remove(0)
}

/// The last word of the name that is a type, such as `Q4_K_M`, with any `UD-` before it.
fn tag(name: &str) -> Option<&str> {
    const STARTS: [&str; 8] = ["q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"];
    let (model, _) = split(name);
    let lower = model.to_ascii_lowercase();
    let is_type = |&start: &usize| {
        let rests = STARTS.iter().filter_map(|letters| lower[start..].strip_prefix(letters));
        rests.into_iter().any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    let start = word_starts(&lower).filter(is_type).last()?;
    let end = lower[start..].find(['-', '.', '/']).map_or(lower.len(), |length| start + length);
    let is_dynamic = start >= 3 && word_starts(&lower).any(|it| &lower[it..start.max(it)] == "ud-");
    Some(&model[if is_dynamic { start - 3 } else { start }..end])
}

fn word_starts(name: &str) -> impl Iterator<Item = usize> {
    [0].into_iter().chain(name.match_indices(['-', '.', '_', '/']).map(|(at, _)| at + 1))
}

/// The models whose own tag or file name is `wanted`, in any letter case.
pub fn exact_matches<'a>(models: &'a [String], wanted: &str) -> Vec<&'a String> {
    let file = first_part(wanted);
    if let Some(model) = models.iter().find(|model| **model == file) {
        return vec![model];
    }
    let is_match = |model: &&String| {
        model.eq_ignore_ascii_case(&file)
            || tag(model).is_some_and(|tag| tag.eq_ignore_ascii_case(wanted))
    };
    models.iter().filter(is_match).collect()
}

/// The exact matches, or else the models that have `wanted` as whole words of their names.
pub fn matches<'a>(models: &'a [String], wanted: &str) -> Vec<&'a String> {
    let exact = exact_matches(models, wanted);
    let wanted = wanted.to_ascii_lowercase();
    let has_words = |model: &&String| {
        let lower = split(model).0.to_ascii_lowercase();
        let mut rests = word_starts(&lower).filter_map(|at| lower[at..].strip_prefix(&wanted));
        rests.any(|rest| rest.is_empty() || rest.starts_with(['-', '.', '/']))
    };
    if exact.is_empty() { models.iter().filter(has_words).collect() } else { exact }
}

/// For each model, its tag if no other has the same, and else its file's name.
pub fn labels(models: &[String]) -> Vec<&str> {
    let tags = Vec::from_iter(models.iter().map(|model| tag(model)));
    let is_unique = |tag: &&str| {
        tags.iter().flatten().filter(|other| other.eq_ignore_ascii_case(tag)).count() == 1
    };
    tags.iter().zip(models).map(|(tag, model)| tag.filter(is_unique).unwrap_or(model)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn repository() -> Vec<String> {
        let names = "README.md M-Q4_K_M.gguf M-Q4_K_S.gguf M-UD-Q4_K_XL.gguf m.q4_0.GGUF M-F16.gguf \
            BF16/M-BF16-00001-of-00002.gguf BF16/M-BF16-00002-of-00002.gguf mmproj-M-F16.gguf \
            M-imatrix.gguf M-Q8_0.gguf old/M-Q8_0.gguf ._M-Q4_K_M.gguf";
        models(&Vec::from_iter(names.split(' ').map(String::from)))
    }

    #[test]
    fn a_tag_picks_its_model_in_any_letter_case() {
        let models = repository();
        for (tag, expected) in [
            ("Q4_K_M", "M-Q4_K_M.gguf"),
            ("q4_k_m", "M-Q4_K_M.gguf"),
            ("Q4_0", "m.q4_0.GGUF"),
            ("UD-Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
            ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
            ("F16", "M-F16.gguf"),
            ("BF16", "BF16/M-BF16-00001-of-00002.gguf"),
            ("BF16/M-BF16-00002-of-00002.gguf", "BF16/M-BF16-00001-of-00002.gguf"),
            ("Q8_0", "M-Q8_0.gguf old/M-Q8_0.gguf"),
            ("M-Q8_0.gguf", "M-Q8_0.gguf"),
            ("Q4_K", ""),
            ("imatrix", ""),
        ] {
            assert_eq!(matches(&models, tag), Vec::from_iter(expected.split_whitespace()), "{tag}");
        }
    }

    #[test]
    fn every_label_that_is_offered_picks_its_model() {
        let models = repository();
        assert_eq!(models.len(), 8);
        for (label, model) in labels(&models).into_iter().zip(&models) {
            assert_eq!(matches(&models, label), [model]);
        }
    }
}
