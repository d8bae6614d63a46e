//! Reads the input on a thread of its own, so that answers and retries go on while it is silent.

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::{io, thread};

use super::Message;

/// No message is read while this many bytes are unsettled.
const WINDOW_BYTES: usize = 32 << 20;

pub(super) struct Reader {
    messages: Receiver<Message>,
    settled_bytes: Sender<usize>,
    has_ended: bool,
}

impl Reader {
    /// At most `window` messages are read and not yet settled. `wake` is called after each, and at the end.
    pub fn start(
        input: impl Iterator<Item = Message> + Send + 'static,
        window: usize,
        wake: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        let (settled_bytes, settled) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            feed(input, window, sender, &settled, &wake);
            wake();
        })?;
        Ok(Self {
            messages,
            settled_bytes,
            has_ended: false,
        })
    }

    /// A message, if one is ready.
    pub fn take(&mut self) -> Option<Message> {
        let next = self.messages.try_recv();
        self.has_ended = matches!(next, Err(TryRecvError::Disconnected));
        next.ok()
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn settle(&self, message: &Message) {
        let _ = self.settled_bytes.send(message.body.len());
    }
}

fn feed(
    input: impl Iterator<Item = Message>,
    window: usize,
    sender: Sender<Message>,
    settled: &Receiver<usize>,
    wake: impl Fn(),
) -> Option<()> {
    let (mut count, mut bytes) = (0, 0);
    for message in input {
        count += 1;
        bytes += message.body.len();
        sender.send(message).ok()?;
        wake();
        while count >= window || bytes >= WINDOW_BYTES {
            bytes -= settled.recv().ok()?;
            count -= 1;
        }
    }
    Some(())
}
