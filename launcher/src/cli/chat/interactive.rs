//! The prompt and its commands. An error costs a turn, unless no later turn could work.

use std::path::{self, PathBuf};
use std::{env, io, mem};

use anyhow::{Result, ensure};
use tokio::sync::watch;

use super::editor::Editor;
use super::screen;
use super::session::Session;
use crate::cli::exit::Failure;
use crate::cli::run::read_image;
use crate::text::chat::{Message, Part, Role};
use crate::util::process::intercept_sigint;

const GREETING: &str =
    "Ctrl-C stops an answer, Ctrl-D ends the chat, and /help lists the commands.";
const HELP: &str = "\
/clear       Forget the conversation
/retry       Answer the last message again
/image FILE  Show a vision model this image with the next message
/exit        End the chat, as Ctrl-D does
Ctrl-C stops an answer. Up and Ctrl-R find earlier messages.
End a line with \\ to continue it. Pasted lines stay one message.";

enum Input<'a> {
    /// Also any other line that starts with a slash, such as a path or Qwen's `/no_think`.
    Message(&'a str),
    Clear,
    Retry,
    Image(&'a str),
    Help,
    Exit,
}

impl<'a> Input<'a> {
    fn parse(text: &'a str) -> Self {
        match text.trim().split_once(' ').unwrap_or((text.trim(), "")) {
            ("/clear", "") => Self::Clear,
            ("/retry", "") => Self::Retry,
            ("/image", file) => Self::Image(file.trim()),
            ("/help" | "/?", "") => Self::Help,
            ("/exit" | "/quit" | "/bye", "") => Self::Exit,
            _ => Self::Message(text),
        }
    }
}

pub fn run(mut session: Session) -> Result<()> {
    let (sigint, mut sigints) = watch::channel(());
    let _intercepted = intercept_sigint(move || sigint.send_replace(()));
    let (mut editor, mut images) = (Editor::new()?, Vec::new());
    screen::note(GREETING);
    while let Some(text) = editor.read()? {
        // A second Ctrl-C at the last answer is not meant for this one.
        sigints.mark_unchanged();
        let stop = async { drop(sigints.changed().await) };
        let outcome = match Input::parse(&text) {
            Input::Message(text) => {
                let parts = mem::take(&mut images).into_iter().chain([Part::Text(text.into())]);
                session.ask(Message::new(Role::User, parts), stop)
            }
            Input::Retry => session.retry(stop),
            Input::Image(file) => attach(&session, file).map(|image| images.push(image)),
            Input::Clear => {
                session.clear();
                images.clear();
                screen::note("The conversation is forgotten.");
                Ok(())
            }
            Input::Help => {
                screen::note(HELP);
                Ok(())
            }
            Input::Exit => break,
        };
        match outcome {
            Err(error) if is_fatal(&error) => return Err(error),
            Err(error) => screen::note(&format!("error: {error:#}")),
            Ok(()) => {}
        }
        screen::note("");
    }
    Ok(())
}

/// The engine has halted, or stdout has closed.
fn is_fatal(error: &anyhow::Error) -> bool {
    let is_closed = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    error.is::<Failure>() || error.downcast_ref().is_some_and(is_closed)
}

fn attach(session: &Session, file: &str) -> Result<Part> {
    ensure!(session.takes_images()?, "this model reads only text");
    // A terminal quotes the name of a file that is dropped on it.
    let file = file.trim_matches(['\'', '"']);
    ensure!(!file.is_empty(), "/image needs a file");
    let in_home = file.strip_prefix("~/").and_then(|rest| Some(env::home_dir()?.join(rest)));
    let image = read_image(&path::absolute(in_home.unwrap_or(PathBuf::from(file)))?)?;
    screen::note("The image goes with your next message.");
    Ok(Part::Image(image))
}
