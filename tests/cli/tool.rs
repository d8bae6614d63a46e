//! Runs commands against one name server.

use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use corestage::net::blocking::Client;
use serde_json::Value;
use tempfile::TempDir;

use crate::common::{Node, PATIENCE, corestage, scratch_dir, wait_for, wait_until};

pub struct Tool {
    namesrv: SocketAddr,
}

/// A command that may still run. Dropping it kills the process.
pub struct Running {
    pub child: Child,
    dir: TempDir,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub bytes: Vec<u8>,
    pub out: String,
    pub err: String,
}

/// A server whose broker has registered.
pub fn served(node: Node) -> (Node, Tool) {
    let node = node.start();
    let tool = Tool::new(node.namesrv_addr());
    tool.await_brokers(1);
    (node, tool)
}

/// A name server, `broker-a` and `broker-b`.
pub fn two_brokers() -> ([Node; 3], Tool) {
    let namesrv = Node::namesrv().start();
    let broker = |name| {
        Node::broker(&[namesrv.namesrv_addr()])
            .set("brokerName", name)
            .start()
    };
    let (a, b, tool) = (
        broker("broker-a"),
        broker("broker-b"),
        Tool::new(namesrv.namesrv_addr()),
    );
    tool.await_brokers(2);
    ([namesrv, a, b], tool)
}

pub fn connect(node: &Node) -> Client {
    Client::connect(node.broker_addr(), PATIENCE).unwrap()
}

pub fn numbered(range: std::ops::Range<u32>) -> String {
    range.map(|number| format!("m{number}\n")).collect()
}

impl Tool {
    pub fn new(namesrv: SocketAddr) -> Self {
        Self { namesrv }
    }

    pub fn await_brokers(&self, count: usize) {
        wait_until("the brokers to register", || {
            let ran = self.run("status --json");
            ran.json()["brokers"].as_array().unwrap().len() == count
        });
    }

    /// `words` are split at spaces; `last` are passed as they are.
    pub fn spawn_with(
        &self,
        words: &str,
        last: &[&str],
        adjust: impl FnOnce(&mut Command),
    ) -> Running {
        Running::spawn(|command| {
            command.env("NAMESRV_ADDR", self.namesrv.to_string());
            command.args(words.split(' ')).args(last);
            if !words.contains("--timeout") {
                command.arg(format!("--timeout={}s", PATIENCE.as_secs()));
            }
            adjust(command);
        })
    }

    pub fn spawn(&self, words: &str) -> Running {
        self.spawn_with(words, &[], |_| {})
    }

    pub fn run(&self, words: &str) -> Ran {
        self.run_with(words, &[])
    }

    pub fn run_with(&self, words: &str, last: &[&str]) -> Ran {
        self.spawn_with(words, last, |_| {}).finish()
    }

    pub fn feed(&self, words: &str, input: impl AsRef<[u8]>) -> Ran {
        let mut running = self.spawn(words);
        // A command that fails stops reading.
        let _ = running
            .child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(input.as_ref());
        running.finish()
    }

    #[track_caller]
    pub fn ok(&self, words: &str) -> Ran {
        self.run(words).ok()
    }

    /// All that a topic holds.
    #[track_caller]
    pub fn stored(&self, topic: &str) -> Vec<Value> {
        self.ok(&format!("tail {topic} --no-follow --json")).lines()
    }
}

impl Running {
    pub fn spawn(adjust: impl FnOnce(&mut Command)) -> Self {
        let dir = scratch_dir();
        let mut command = corestage(dir.path());
        let file = |name| File::create(dir.path().join(name)).unwrap();
        command
            .stdin(Stdio::piped())
            .stdout(file("out"))
            .stderr(file("err"));
        adjust(&mut command);
        let child = command.spawn().unwrap();
        Self { child, dir }
    }

    pub fn write(&mut self, input: &str) {
        let stdin = self.child.stdin.as_mut().unwrap();
        stdin.write_all(input.as_bytes()).unwrap();
    }

    pub fn out(&self) -> String {
        self.text("out")
    }

    #[track_caller]
    pub fn await_err(&self, text: &str) {
        wait_until(text, || self.text("err").contains(text));
    }

    #[track_caller]
    pub fn await_lines(&self, count: usize) {
        wait_until("lines of output", || self.out().lines().count() >= count);
    }

    /// Ends the input and waits for the exit.
    pub fn finish(mut self) -> Ran {
        drop(self.child.stdin.take());
        let status = wait_for("the command to exit", || self.child.try_wait().unwrap());
        Ran {
            code: status.code().expect("an exit code"),
            bytes: fs::read(self.path("out")).unwrap(),
            out: self.out(),
            err: self.text("err"),
        }
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).into_owned()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, says: &str) -> Self {
        assert_eq!(self.code, code, "{}{}", self.out, self.err);
        assert!(self.err.contains(says), "{says:?} is not in {}", self.err);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{}{}", self.out, self.err))
    }

    pub fn lines(&self) -> Vec<Value> {
        let lines = self.out.lines();
        lines
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The output's lines, with single spaces between the words.
    pub fn rows(&self) -> Vec<String> {
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        self.out.lines().map(words).collect()
    }
}

/// One field of each object, as text.
pub fn column<'a>(objects: impl IntoIterator<Item = &'a Value>, key: &str) -> Vec<String> {
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    objects.into_iter().map(|it| text(&it[key])).collect()
}
