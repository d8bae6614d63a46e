//! The generator against a small broker that can be told to cheat.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Mutex;
use std::thread;

use bytes::BytesMut;
use corestage::protocol::{
    Frame, PullHeader, PullOffsets, PullReply, Refusal, Reply, RequestCode, Response, ResponseCode,
    SendHeader, SendReply,
};
use corestage_shards::record::{Record, body_crc};
use corestage_shards::{PhysicalOffset, QueueId, Timestamp};

use super::*;

const MESSAGES: u64 = 200;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    ChangesAByte,
    ServesAnotherInstead,
    SwapsTwo,
    StoresTwice,
    SkipsAnOffset,
    IsBusy,
    Refuses,
}

struct Broker {
    address: SocketAddr,
    fault: Fault,
    queues: Mutex<[Vec<Vec<u8>>; 2]>,
}

impl Broker {
    fn start(fault: Fault) -> Generator {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let broker = Arc::new(Self {
            address,
            fault,
            queues: Mutex::default(),
        });
        thread::spawn(move || {
            for socket in listener.incoming() {
                let broker = Arc::clone(&broker);
                thread::spawn(move || broker.serve(socket.unwrap()));
            }
        });
        Generator {
            threads: NonZeroU32::new(2).unwrap(),
            ..Generator::new(address)
        }
    }

    fn serve(&self, mut socket: TcpStream) -> std::io::Result<()> {
        let (mut input, mut buffer) = (BytesMut::new(), [0; 4096]);
        while let bytes @ 1.. = socket.read(&mut buffer)? {
            input.extend_from_slice(&buffer[..bytes]);
            let mut out = Vec::new();
            while let Some(request) = Frame::decode(&mut input).unwrap() {
                match request.request_code() {
                    RequestCode::SEND_MESSAGE_V2 => self.store(&request, &mut out),
                    RequestCode::PULL_MESSAGE => self.pull(&request, &mut out),
                    _ => {
                        let queue: usize = request.required("queueId").unwrap();
                        let end = self.queues.lock().unwrap()[queue].len();
                        Response::success()
                            .field("offset", end)
                            .encode(request.reply_to().unwrap(), &mut out);
                    }
                }
            }
            socket.write_all(&out)?;
        }
        Ok(())
    }

    fn store(&self, request: &Frame, out: &mut Vec<u8>) {
        let (queue_id, to) = (
            SendHeader::parse(request).unwrap().queue_id as u32,
            request.reply_to().unwrap(),
        );
        let queue = &mut self.queues.lock().unwrap()[queue_id as usize];
        let (offset, mut body) = (queue.len(), request.body().to_vec());
        match (self.fault, queue_id, offset) {
            (Fault::IsBusy, 1, _) => {
                return Refusal::new(ResponseCode::SYSTEM_BUSY, "later").encode(to, out);
            }
            (Fault::Refuses, 1, 50) => return Refusal::system_error("no room").encode(to, out),
            (Fault::ChangesAByte, 1, 50) => body[30] ^= 1,
            (Fault::ServesAnotherInstead, 1, 50) => body = queue[0].clone(),
            (Fault::SwapsTwo, 1, 50) => body = std::mem::replace(&mut queue[49], body),
            (Fault::StoresTwice, 1, 50) => queue.push(body.clone()),
            _ => {}
        }
        queue.push(body);
        SendReply {
            code: ResponseCode::SUCCESS,
            store_host: self.address,
            physical_offsets: &[PhysicalOffset(0)],
            queue_id: QueueId(queue_id),
            queue_offset: QueueOffset(offset as u64),
            region: "here",
            trace_on: false,
            recall_handle: None,
            transaction_id: None,
        }
        .encode(to, out);
    }

    fn pull(&self, request: &Frame, out: &mut Vec<u8>) {
        let pull = PullHeader::parse(request).unwrap();
        let queue = &self.queues.lock().unwrap()[pull.queue_id as usize];
        let skipped = usize::from(self.fault == Fault::SkipsAnOffset && pull.queue_offset > 0);
        let (mut records, mut next) = (Vec::new(), pull.queue_offset);
        for (offset, body) in (0..).zip(queue).skip(next as usize + skipped).take(32) {
            let record = Record {
                body_crc: body_crc(body),
                queue_id: QueueId(pull.queue_id as u32),
                flag: 0,
                queue_offset: QueueOffset(offset),
                physical_offset: PhysicalOffset(0),
                sys_flag: 0,
                born_time: Timestamp(0),
                born_host: self.address,
                store_time: Timestamp(0),
                store_host: self.address,
                reconsume_times: 0,
                prepared_offset: PhysicalOffset(0),
                body,
                topic: &pull.topic,
                properties: &[],
            };
            record.encode(&mut records);
            next += 1;
        }
        let code = if records.is_empty() {
            ResponseCode::PULL_NOT_FOUND
        } else {
            ResponseCode::SUCCESS
        };
        let offsets = PullOffsets {
            next_begin_offset: next,
            min_offset: 0,
            max_offset: queue.len() as i64,
            suggest_which_broker_id: 0,
        };
        PullReply {
            code,
            remark: "",
            offsets,
            records: &records,
        }
        .encode(request.reply_to().unwrap(), out);
    }
}

fn queues() -> [QueueKey; 2] {
    [QueueKey::new("T", 0), QueueKey::new("T", 1)]
}

fn plan(queues: &[QueueKey]) -> SendPlan<'_> {
    SendPlan {
        connections: NonZeroU32::new(2).unwrap(),
        ..SendPlan::new(queues, Shape::plain(64), Limit::Requests(MESSAGES))
    }
}

fn send_and_verify(fault: Fault) -> Result<Sent> {
    let (generator, queues) = (Broker::start(fault), queues());
    let sent = generator.send(&plan(&queues))?;
    generator.read_back(&queues, &[QueueOffset(0); 2], &sent)?;
    Ok(sent)
}

#[test]
fn an_honest_broker_passes() {
    assert_eq!(
        send_and_verify(Fault::None).unwrap().totals.messages,
        MESSAGES
    );
    let outcomes = Broker::start(Fault::None)
        .end_to_end(&[plan(&queues())])
        .unwrap();
    assert_eq!(outcomes[0].1.totals.messages, MESSAGES);
}

#[test]
fn busy_answers_do_not_count_as_sends() {
    let sent = send_and_verify(Fault::IsBusy).unwrap();
    assert_eq!(
        (sent.totals.messages, sent.busy),
        (MESSAGES / 2, MESSAGES / 2)
    );
}

#[test]
fn each_kind_of_cheating_is_caught() {
    for (fault, complaint) in [
        (Fault::ChangesAByte, "differ from those"),
        (Fault::ServesAnotherInstead, "differ from those"),
        (Fault::SwapsTwo, "at other offsets"),
        (Fault::StoresTwice, "grew by 201"),
        (Fault::SkipsAnOffset, "sent offset 33"),
        (Fault::Refuses, "no room"),
    ] {
        let error = format!("{:#}", send_and_verify(fault).err().expect(complaint));
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn a_timer_that_fires_early_is_caught() {
    let queues = queues();
    let mut plan = plan(&queues);
    plan.shape.delivery = Delivery::Timer {
        delay: 60 * PATIENCE,
        spread: PATIENCE,
    };
    let error = Broker::start(Fault::None)
        .end_to_end(&[plan])
        .err()
        .unwrap();
    assert_eq!(
        error.to_string(),
        "200 messages arrived before they were due"
    );
}
