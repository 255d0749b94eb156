//! The server's processes, watched as systemd would watch them, and their clients.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::support::eventually;

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
const IS_SERVER: &str = "RESTART_TEST_SERVER";

/// All its processes are killed when it is dropped.
pub(crate) struct Service {
    first: Child,
    pub(crate) folder: PathBuf,
    lines: mpsc::Receiver<String>,
    passed_over: Vec<String>,
    manager: UnixDatagram,
    pub(crate) pid: u32,
    /// Of the server that counts, the one that does not move, and the one for WebSockets.
    pub(crate) addresses: Vec<SocketAddr>,
}

impl Service {
    /// Each test must begin with this, since the server runs in its place.
    pub(crate) fn folder() -> PathBuf {
        if env::var_os(IS_SERVER).is_some() {
            crate::server::main();
        }
        let name = format!("restart-{}-{:?}", process::id(), thread::current().id());
        let folder = env::temp_dir().join(name.replace(['(', ')'], ""));
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    pub(crate) fn start(plan: &str) -> Self {
        let mut service = Self::launch(plan, r#"exec ./program "$@""#, Stdio::null());
        assert_eq!(
            service.next_notice(),
            format!("MAINPID={}\nREADY=1\n", service.pid)
        );
        service
    }

    /// `script` is to run `./program`. This returns once that has bound its sockets.
    pub(crate) fn launch(plan: &str, script: &str, input: Stdio) -> Self {
        let folder = Self::folder();
        fs::write(folder.join("plan"), plan).unwrap();
        symlink(env::current_exe().unwrap(), folder.join("program")).unwrap();
        let manager = UnixDatagram::bind(folder.join("manager")).unwrap();
        manager.set_read_timeout(Some(PATIENCE)).unwrap();
        let test = thread::current().name().unwrap().to_owned();
        let mut first = Command::new("sh")
            .args([
                "-c",
                script,
                "sh",
                &test,
                "--exact",
                "--nocapture",
                "--quiet",
            ])
            .envs([
                (IS_SERVER, "1".into()),
                ("NOTIFY_SOCKET", folder.join("manager")),
            ])
            .current_dir(&folder)
            .process_group(0)
            .stdin(input)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (printed, (sender, lines)) = (
            BufReader::new(first.stdout.take().unwrap()),
            mpsc::channel(),
        );
        thread::spawn(move || {
            printed
                .lines()
                .try_for_each(|line| sender.send(line.unwrap()))
        });
        let mut service = Self {
            pid: first.id(),
            first,
            folder,
            lines,
            passed_over: Vec::new(),
            manager,
            addresses: Vec::new(),
        };
        service.addresses = service.next_bound().1;
        service
    }

    pub(crate) fn plan(&self, plan: &str) {
        fs::write(self.folder.join("next plan"), plan).unwrap();
        fs::rename(self.folder.join("next plan"), self.folder.join("plan")).unwrap();
    }

    /// The rest of the next line that starts with `start`.
    pub(crate) fn line(&mut self, start: &str) -> String {
        loop {
            if let Some(index) = self.passed_over.iter().position(|it| it.starts_with(start)) {
                return self.passed_over.remove(index)[start.len()..]
                    .trim()
                    .to_owned();
            }
            self.passed_over
                .push(self.lines.recv_timeout(PATIENCE).expect(start));
        }
    }

    /// The next process to bind its sockets, with their addresses.
    pub(crate) fn next_bound(&mut self) -> (u32, Vec<SocketAddr>) {
        let line = self.line("bound");
        let mut words = line.split(' ');
        let pid = words.next().unwrap().parse().unwrap();
        (pid, words.map(|it| it.parse().unwrap()).collect())
    }

    pub(crate) fn next_notice(&mut self) -> String {
        let mut notice = [0; 256];
        let len = self
            .manager
            .recv(&mut notice)
            .expect("a notice for systemd");
        String::from_utf8(notice[..len].to_vec()).unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid as i32).unwrap(), signal).unwrap();
    }

    pub(crate) fn begin_restart(&mut self, plan: &str) {
        self.plan(plan);
        self.signal(Signal::USR2);
        let notice = self.next_notice();
        assert!(
            notice.starts_with("RELOADING=1\nMONOTONIC_USEC="),
            "{notice}"
        );
    }

    /// Returns whether another process has taken over.
    pub(crate) fn end_restart(&mut self) -> bool {
        let notice = self.next_notice();
        let pid = notice
            .strip_prefix("MAINPID=")
            .and_then(|it| it.strip_suffix("\nREADY=1\n"));
        let pid = pid.expect(&notice).parse().unwrap();
        std::mem::replace(&mut self.pid, pid) != pid
    }

    pub(crate) fn restart(&mut self, plan: &str) -> bool {
        self.begin_restart(plan);
        self.end_restart()
    }

    /// Waits for the process's end, and gives `MOVED DRAINED IS_CLEAN`.
    pub(crate) fn report_of(&mut self, pid: u32) -> String {
        let report = self.line(&format!("report {pid} "));
        wait_for_end(pid);
        report
    }

    pub(crate) fn client(&self, server: usize) -> Client<TcpStream> {
        let stream = TcpStream::connect(self.addresses[server]).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Client(BufReader::new(stream))
    }

    pub(crate) fn unix_client(&self) -> Client<UnixStream> {
        let stream = UnixStream::connect(self.folder.join("socket")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Client(BufReader::new(stream))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // The group's id stays taken until its leader has been waited for.
        let _ = kill_process_group(Pid::from_child(&self.first), Signal::KILL);
        let _ = self.first.wait();
        let _ = fs::remove_dir_all(&self.folder);
    }
}

pub(crate) fn wait_for_end(pid: u32) {
    eventually("the process ends", || {
        let is_last_thread =
            fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count) <= 1;
        is_last_thread
            && fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |it| it.contains(") Z"))
    });
}

pub(crate) struct Client<S>(pub(crate) BufReader<S>);

impl<S: Read + Write> Client<S> {
    pub(crate) fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// The next answer's process, count and text.
    pub(crate) fn try_answer(&mut self) -> io::Result<(u32, u64, String)> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let [pid, count, text] = Vec::from_iter(line.trim_end().splitn(3, ' '))[..] else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        Ok((pid.parse().unwrap(), count.parse().unwrap(), text.into()))
    }

    pub(crate) fn try_ask(&mut self) -> io::Result<(u32, u64)> {
        self.0.get_mut().write_all(b"who\n")?;
        self.try_answer().map(|(pid, count, _)| (pid, count))
    }

    /// Which process answers, and with which count.
    #[track_caller]
    pub(crate) fn ask(&mut self) -> (u32, u64) {
        self.try_ask().unwrap()
    }
}
