//! A slave's way to its master, on which a test can hold back one shard's stream.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use corestage_shards::QueueKey;

use crate::TOPIC;
use crate::common::Node;

pub const CONTROL_LOG: u8 = 255;
/// The master's nonce, its proof and its offer, after which the slave counts as connected.
const OPENING_MESSAGES: usize = 3;

type Held = Arc<(Mutex<Holds>, Condvar)>;

#[derive(Default)]
struct Holds {
    shards: BTreeSet<u8>,
    /// The control log is held once a message with this text has passed.
    after: Option<&'static str>,
}

pub struct Relay {
    pub address: SocketAddr,
    held: Held,
}

pub fn shard_of(queue: i32) -> u8 {
    QueueKey::new(TOPIC, queue as u32).shard(2).0
}

impl Relay {
    pub fn to(master: &Node) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, held) = (listener.local_addr().unwrap(), Held::default());
        let (master, shared) = (master.ports.replication(), held.clone());
        thread::spawn(move || {
            for slave in listener.incoming().flatten() {
                let held = shared.clone();
                thread::spawn(move || {
                    let _ = relay(&slave, master, &held);
                    let _ = slave.shutdown(Shutdown::Both);
                });
            }
        });
        Self { address, held }
    }

    pub fn hold(&self, shard: u8) {
        self.held.0.lock().unwrap().shards.insert(shard);
    }

    pub fn hold_control_log_after(&self, text: &'static str) {
        self.held.0.lock().unwrap().after = Some(text);
    }

    pub fn release(&self) {
        *self.held.0.lock().unwrap() = Holds::default();
        self.held.1.notify_all();
    }
}

/// The next message on a replication link that is not a keep-alive.
pub fn receive(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    loop {
        let mut length = [0; 4];
        stream.read_exact(&mut length)?;
        let mut message = vec![0; u32::from_be_bytes(length) as usize];
        stream.read_exact(&mut message)?;
        if !message.is_empty() {
            return Ok(message);
        }
    }
}

pub fn send(mut stream: &TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u32).to_be_bytes(), message].concat())
}

fn relay(mut slave: &TcpStream, master: SocketAddr, held: &Held) -> io::Result<()> {
    let (mut preamble, mut master) = ([0; 8], TcpStream::connect(master)?);
    slave.read_exact(&mut preamble)?;
    master.write_all(&preamble)?;
    slave.set_nodelay(true).and(master.set_nodelay(true))?;
    let (mut from, mut to) = (slave.try_clone()?, master.try_clone()?);
    thread::spawn(move || {
        let _ = io::copy(&mut from, &mut to);
        to.shutdown(Shutdown::Both)
    });
    for count in 0.. {
        let message = receive(&master)?;
        let is_held =
            |held: &mut Holds| count >= OPENING_MESSAGES && held.shards.contains(&preamble[7]);
        let mut holds = held.1.wait_while(held.0.lock().unwrap(), is_held).unwrap();
        let has = |text| String::from_utf8_lossy(&message).contains(text);
        if preamble[7] == CONTROL_LOG && holds.after.is_some_and(has) {
            holds.shards.insert(CONTROL_LOG);
        }
        drop(holds);
        send(slave, &message)?;
    }
    Ok(())
}
