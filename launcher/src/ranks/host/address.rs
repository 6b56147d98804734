//! The socket on which a rank connects to the launcher. It leaves nothing in the temp folder, even
//! after SIGKILL.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{LazyLock, Once};

/// A socket's path is silently cut at 107 bytes, and ipc-channel adds 18 to the folder's.
const MAX_TEMP_FOLDER_BYTES: usize = 80;

pub struct Address {
    pub path: String,
    /// The descriptor that `path` refers to, once the socket is unlinked.
    handle: Option<File>,
}

/// Makes sure that ipc-channel's sockets get a path that fits.
pub fn choose_temp_folder() {
    static CHOSEN: Once = Once::new();
    CHOSEN.call_once(|| {
        let folder = std::env::temp_dir();
        let fits = folder.to_str().is_some_and(|path| path.len() <= MAX_TEMP_FOLDER_BYTES);
        if !fits || !folder.is_dir() {
            let _ = tempfile::env::override_temp_dir("/tmp".as_ref());
        }
    });
}

impl Address {
    /// Removes a listening socket and its own folder, where the system can still connect to it
    /// through a descriptor. Elsewhere they stay until the rank has connected.
    pub fn take_over(socket: String) -> Self {
        static IS_SUPPORTED: LazyLock<bool> = LazyLock::new(|| try_nameless_socket().is_ok());
        let nameless = IS_SUPPORTED.then(|| Self::nameless(socket.as_ref()).ok()).flatten();
        nameless.unwrap_or(Self { path: socket, handle: None })
    }

    /// What a rank must inherit for the path to work.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.handle.as_ref().map(File::as_raw_fd)
    }

    fn nameless(socket: &Path) -> io::Result<Self> {
        let handle = File::options().read(true).custom_flags(libc::O_PATH).open(socket)?;
        fs::remove_file(socket)?;
        let _ = socket.parent().map(fs::remove_dir);
        Ok(Self { path: format!("/proc/self/fd/{}", handle.as_raw_fd()), handle: Some(handle) })
    }
}

fn try_nameless_socket() -> io::Result<()> {
    let folder = tempfile::tempdir()?;
    let socket = folder.path().join("socket");
    let _listener = UnixListener::bind(&socket)?;
    let address = Address::nameless(&socket)?;
    UnixStream::connect(&address.path).map(drop)
}
