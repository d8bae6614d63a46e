//! A broker that stores nothing, against which the generator shows its own ceiling.
//!
//! It acknowledges every send, and answers every pull with as many made-up records as it asks for.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use bytes::BytesMut;
use corestage::model::Batch;
use corestage::protocol::{
    Frame, FrameWriter, PullHeader, Reply, ReplyTo, RequestCode, ResponseCode, SendReply,
};
use corestage_shards::record::{Record, body_crc};
use corestage_shards::{PhysicalOffset, QueueId, QueueOffset, Timestamp};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::Generator;
use super::stamp::Stamp;

/// About what a broker keeps with one of the generator's messages.
const PROPERTIES: [u8; 72] = [b'x'; 72];

pub struct NullBroker {
    address: SocketAddr,
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

struct Answers {
    address: SocketAddr,
    body: Vec<u8>,
    body_crc: u32,
    physical_offsets: Vec<PhysicalOffset>,
}

impl NullBroker {
    /// Runs on one thread, on `cores`. Pulled messages have bodies of `body_bytes`.
    pub fn start(cores: CpuSet, body_bytes: usize) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (address, stopping) = (listener.local_addr()?, Arc::new(AtomicBool::new(false)));
        let (body, told) = (Stamp::blank_body(body_bytes), Arc::clone(&stopping));
        let answers = Answers {
            address,
            body_crc: body_crc(&body),
            body,
            physical_offsets: Vec::new(),
        };
        let thread = thread::spawn(move || {
            let pinned = sched_setaffinity(None, &cores).map_err(io::Error::from);
            if let Err(error) = pinned.and_then(|()| answers.serve(&listener, &told)) {
                eprintln!("The server that does nothing has failed: {error}");
            }
        });
        Ok(Self {
            address,
            stopping,
            thread: Some(thread),
        })
    }

    pub fn generator(&self) -> Generator {
        Generator::new(self.address)
    }
}

impl Drop for NullBroker {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::SeqCst);
        if let (Ok(_), Some(thread)) = (TcpStream::connect(self.address), self.thread.take()) {
            _ = thread.join();
        }
    }
}

impl Answers {
    fn serve(mut self, listener: &TcpListener, stopping: &AtomicBool) -> io::Result<()> {
        let mut clients: Vec<(TcpStream, BytesMut)> = Vec::new();
        let (mut buffer, mut out) = (vec![0; 256 << 10], Vec::new());
        while !stopping.load(Ordering::SeqCst) {
            let sockets = clients.iter().map(|(it, _)| PollFd::new(it, PollFlags::IN));
            let mut sockets: Vec<_> = sockets
                .chain([PollFd::new(listener, PollFlags::IN)])
                .collect();
            // While it has clients it never sleeps, since no broker can answer sooner than that.
            let at_once = (!clients.is_empty()).then(Timespec::default);
            retry_on_intr(|| poll(&mut sockets, at_once.as_ref()))?;
            let ready: Vec<bool> = sockets.iter().map(|it| !it.revents().is_empty()).collect();
            let mut ready = ready.into_iter();
            clients.retain_mut(|(socket, input)| {
                ready.next() == Some(false)
                    || self.turn(socket, input, &mut buffer, &mut out).is_ok()
            });
            if ready.next() == Some(true) {
                let (socket, _) = listener.accept()?;
                socket.set_nodelay(true)?;
                clients.push((socket, BytesMut::new()));
            }
        }
        Ok(())
    }

    fn turn(
        &mut self,
        socket: &mut TcpStream,
        input: &mut BytesMut,
        buffer: &mut [u8],
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let bytes = socket.read(buffer)?;
        anyhow::ensure!(bytes > 0, "the client has left");
        input.extend_from_slice(&buffer[..bytes]);
        out.clear();
        while let Some(request) = Frame::decode(input)? {
            let to = request.reply_to().context("a one-way request")?;
            if request.request_code() == RequestCode::PULL_MESSAGE {
                self.pull(&PullHeader::parse(&request)?, to, out)?;
                socket.write_all(out)?;
                out.clear();
            } else {
                self.send(&request, to, out)?;
            }
        }
        Ok(socket.write_all(out)?)
    }

    fn send(&mut self, request: &Frame, to: ReplyTo, out: &mut Vec<u8>) -> Result<()> {
        let messages = match request.request_code() {
            RequestCode::SEND_BATCH_MESSAGE => Batch::parse(request.body())?.len(),
            _ => 1,
        };
        self.physical_offsets.resize(messages, PhysicalOffset(0));
        SendReply {
            code: ResponseCode::SUCCESS,
            store_host: self.address,
            physical_offsets: &self.physical_offsets,
            queue_id: QueueId(request.required("e")?),
            queue_offset: QueueOffset(0),
            region: "DefaultRegion",
            trace_on: true,
            recall_handle: None,
            transaction_id: None,
        }
        .encode(to, out);
        Ok(())
    }

    fn pull(&self, pull: &PullHeader, to: ReplyTo, out: &mut Vec<u8>) -> Result<()> {
        let mut record = Record {
            body_crc: self.body_crc,
            queue_id: QueueId(pull.queue_id.try_into()?),
            flag: 0,
            queue_offset: QueueOffset(pull.queue_offset.try_into()?),
            physical_offset: PhysicalOffset(0),
            sys_flag: 0,
            born_time: Timestamp(0),
            born_host: self.address,
            store_time: Timestamp(0),
            store_host: self.address,
            reconsume_times: 0,
            prepared_offset: PhysicalOffset(0),
            body: &self.body,
            topic: &pull.topic,
            properties: &PROPERTIES,
        };
        FrameWriter::response(out, to, ResponseCode::SUCCESS, "FOUND").finish_with(|out| {
            for _ in 0..pull.max_msg_nums {
                record.encode(out);
                record.queue_offset = record.queue_offset + 1;
            }
        });
        Ok(())
    }
}
