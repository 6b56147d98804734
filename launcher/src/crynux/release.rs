//! What differs between releases of the stock worker. No other code looks at a version.

use crynux_protocol::plan::Transformers;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Release {
    /// Its patch releases are taken to follow the same rules, which verification then checks.
    pub version: &'static str,
    pub transformers: Transformers,
    pub schema: Schema,
    pub stopping: Stopping,
    /// Under tensor parallel or with images it leaves the token ids on the CPU, so transformers
    /// copies the logits there to choose a token.
    pub samples_on_host: bool,
    /// The node names the commit to download or load, and a reply says what is loaded.
    pub loads_by_commit: bool,
    /// Its image tasks run Stable Diffusion's UNet pipelines, which are the ones that we have.
    pub runs_unets: bool,
}

/// The arguments of an LLM task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Schema {
    /// Unknown keys are dropped, a tool is any object, and `template_args` override everything.
    Lenient,
    /// Unknown keys are invalid, tools are typed, and a task may constrain its output.
    Strict,
}

/// How a row of an LLM task ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stopping {
    /// Only the tokenizer's EOS token is reported as `stop`, and any `stop_strings` are an error.
    TokenizerEos,
    /// Every EOS token of the generation config is reported as `stop`, and so is a stop string,
    /// which is cut from the text.
    AnyEosOrString,
}

pub static V3_5: Release = Release {
    version: "3.5.0",
    transformers: Transformers::V5_14,
    schema: Schema::Lenient,
    stopping: Stopping::TokenizerEos,
    samples_on_host: true,
    loads_by_commit: false,
    runs_unets: true,
};

pub static V3_8: Release = Release {
    version: "3.8.0",
    transformers: Transformers::V5_19,
    schema: Schema::Strict,
    stopping: Stopping::AnyEosOrString,
    samples_on_host: false,
    loads_by_commit: true,
    runs_unets: false,
};

pub static NEWEST: &Release = &V3_8;

impl Release {
    /// The rules of a worker that announces `version`. Those between and after the described
    /// releases are not known.
    pub fn of_worker(version: &str) -> Option<&'static Self> {
        match major_and_minor(version)? {
            (3, ..=5) => Some(&V3_5),
            (3, 8) => Some(&V3_8),
            _ => None,
        }
    }

    /// The rules of the oldest described worker that the relay would give a task of `version` to.
    /// `None` if the task is newer than all of them. 3.5.0 ignores a version that is no number.
    pub fn of_task(version: Option<&str>) -> Option<&'static Self> {
        match version.and_then(major_and_minor) {
            None | Some((..3, _) | (3, ..=5)) => Some(&V3_5),
            Some((3, ..=8)) => Some(&V3_8),
            Some(_) => None,
        }
    }
}

fn major_and_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_of_another_release_is_not_described() {
        let of = |version| Release::of_worker(version).map(|release| release.version);
        assert_eq!(["3.5.0", "3.5.7", "3.8.12"].map(of), ["3.5.0", "3.5.0", "3.8.0"].map(Some));
        assert_eq!(["3.6.0", "3.7.1", "3.9.0", "3.50.0", "4.5.0", "new", ""].map(of), [None; 7]);
    }

    #[test]
    fn a_task_follows_the_oldest_release_that_would_be_given_it() {
        let of = |version| Release::of_task(version).map(|release| release.version);
        assert_eq!([None, Some("2.5.0"), Some("3.5.2"), Some("x")].map(of), [Some("3.5.0"); 4]);
        assert_eq!([Some("3.6.0"), Some("3.7.0"), Some("3.8.1")].map(of), [Some("3.8.0"); 3]);
        assert_eq!([Some("3.9.0"), Some("4.0.0")].map(of), [None; 2]);
    }
}
