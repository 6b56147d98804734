//! A launch on a pseudo-terminal, with a keyboard and a record of the screen.

use std::ffi::CStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crynux_tests::{Launch, Running, holds_within, launcher};

pub const PROMPT: &str = ">>> ";
/// It only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(120);

pub struct Terminal {
    pub launch: Running,
    pub keyboard: Keyboard,
}

pub struct Keyboard {
    master: File,
    slave: File,
    /// What has been written and not yet taken.
    output: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    /// `options` adds to a launcher that has the terminal as its controlling one.
    pub fn start(options: impl FnOnce(Launch) -> Launch) -> Self {
        let open = |path: &str| {
            File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path).unwrap()
        };
        let (master, mut name) = (open("/dev/ptmx"), [0u8; 64]);
        // SAFETY: the descriptor is open, and the buffer is as long as stated.
        unsafe {
            assert_eq!(libc::unlockpt(master.as_raw_fd()), 0);
            assert_eq!(
                libc::ptsname_r(master.as_raw_fd(), name.as_mut_ptr().cast(), name.len()),
                0
            );
        }
        let path = CStr::from_bytes_until_nul(&name).unwrap().to_str().unwrap();
        let keyboard = Keyboard { slave: open(path), master, output: Arc::default() };
        let (mut master, output) = (keyboard.master.try_clone().unwrap(), keyboard.output.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(read @ 1..) = master.read(&mut buffer) {
                output.lock().unwrap().extend(&buffer[..read]);
            }
        });
        let script = r#"unset NO_COLOR; exec "$0" "$@" <>"$TERMINAL" >&0 2>&0"#;
        let launch = Launch::of("setsid").args(["sh", "-c", script]).arg(launcher());
        let launch = options(launch.env("TERMINAL", path).env("TERM", "xterm")).start();
        Self { launch, keyboard }
    }
}

impl Keyboard {
    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Takes the output up to and including `text`, and returns what came before it.
    #[track_caller]
    pub fn until(&self, text: &str) -> String {
        let find = |output: &[u8]| output.windows(text.len()).position(|it| it == text.as_bytes());
        let has_come = || find(&self.output.lock().unwrap()).is_some();
        holds_within(DEADLINE, Duration::from_millis(2), has_come);
        let mut output = self.output.lock().unwrap();
        let Some(start) = find(&output) else {
            panic!("no {text:?} in {:?}", String::from_utf8_lossy(&output));
        };
        let taken: Vec<_> = output.drain(..start + text.len()).take(start).collect();
        String::from_utf8(taken).unwrap()
    }

    /// Types at the prompt, and waits until the editor has let go of the terminal.
    #[track_caller]
    pub fn enter(&mut self, keys: &str) {
        self.press(&format!("{keys}\r"));
        self.until("\x1b[?2004l");
    }

    /// The output up to the next prompt.
    #[track_caller]
    pub fn response(&self) -> String {
        let response = self.until("\x1b[?2004h");
        self.until(PROMPT);
        response.trim().replace("\r\n", "\n")
    }

    #[track_caller]
    pub fn ask(&mut self, keys: &str) -> String {
        self.enter(keys);
        self.response()
    }

    /// Whether it echoes and reads whole lines, as a shell expects to find it.
    pub fn is_cooked(&self) -> bool {
        // SAFETY: zeros are a valid `termios`, and the call fills it in.
        let flags = unsafe {
            let mut mode: libc::termios = std::mem::zeroed();
            assert_eq!(libc::tcgetattr(self.slave.as_raw_fd(), &mut mode), 0);
            mode.c_lflag
        };
        flags & libc::ECHO != 0 && flags & libc::ICANON != 0
    }
}
