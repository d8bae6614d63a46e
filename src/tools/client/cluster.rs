//! One request at a time, to a name server or to a broker.
//!
//! Only requests that do no harm when repeated go through here: one that finds a kept connection
//! closed is sent again on a new one.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use smol_str::SmolStr;

use super::{Broker, Cause, Error, Result, Route, absent_on};
use crate::net::blocking::{self, Client};
use crate::protocol::body::ClusterInfo;
use crate::protocol::signature::Credentials;
use crate::protocol::{Envelope, Frame, Request, RequestCode, ResponseCode};
use crate::tls::Tls;

/// Past this many, the kept connections are closed.
const CONNECTIONS_MAX: usize = 256;
const ROUTE_POLL: Duration = Duration::from_millis(20);

/// How servers are dialled.
#[derive(Clone)]
pub struct Dialer {
    pub timeout: Duration,
    pub tls: Option<Tls>,
    /// Signs requests to brokers. A name server checks no signature, and could pass one on.
    pub credentials: Option<Credentials>,
}

impl Dialer {
    pub(super) fn connect(&self, address: &str) -> Result<Client> {
        let connected = match &self.tls {
            Some(tls) => Client::connect_tls(address, self.timeout, tls),
            None => Client::connect(address, self.timeout),
        };
        connected.map_err(|error| Error::unreachable(address, error))
    }
}

pub struct Cluster {
    /// The one that answered last comes first.
    pub name_servers: Vec<String>,
    pub(super) dialer: Dialer,
    connections: HashMap<SmolStr, Client>,
}

impl Cluster {
    pub fn new(name_servers: Vec<String>, dialer: Dialer) -> Self {
        Self {
            name_servers,
            dialer,
            connections: HashMap::new(),
        }
    }

    /// Every broker, by name.
    pub fn brokers(&mut self) -> Result<Vec<Broker>> {
        self.any_name_server(Self::brokers_known_to)
    }

    pub fn brokers_known_to(&mut self, name_server: &str) -> Result<Vec<Broker>> {
        let request = Request::new(RequestCode::GET_BROKER_CLUSTER_INFO);
        let info: ClusterInfo = self.fetch(name_server, &request)?;
        Ok(info.broker_addr_table.into_values().map(Broker).collect())
    }

    pub fn route(&mut self, topic: &str) -> Result<Option<Route>> {
        let request = Request::new(RequestCode::GET_ROUTEINFO_BY_TOPIC).field("topic", topic);
        self.any_name_server(|this, address| {
            let data = absent_on(ResponseCode::TOPIC_NOT_EXIST, this.fetch(address, &request))?;
            let route = data.map(Route::new).transpose();
            route.map_err(|problem| Error::malformed(address, problem))
        })
    }

    pub fn existing_route(&mut self, topic: &str) -> Result<Route> {
        self.route(topic)?
            .ok_or_else(|| Error::NoTopic(topic.into()))
    }

    /// Gives brokers the time to register a change. Says whether the route came to be as wanted.
    pub fn await_route(&mut self, topic: &str, wanted: impl Fn(&Route) -> bool) -> bool {
        let started = Instant::now();
        while started.elapsed() < self.dialer.timeout {
            match self.route(topic) {
                Ok(Some(route)) if wanted(&route) => return true,
                Ok(_) => std::thread::sleep(ROUTE_POLL),
                Err(_) => break,
            }
        }
        false
    }

    fn any_name_server<T>(&mut self, ask: impl Fn(&mut Self, &str) -> Result<T>) -> Result<T> {
        let (mut details, mut likeliest) = (Vec::new(), Cause::Other);
        for _ in 0..self.name_servers.len() {
            let address = self.name_servers[0].clone();
            match ask(self, &address) {
                Err(Error::Unreachable { detail, cause, .. }) => {
                    details.push(format!("{address}: {detail}"));
                    likeliest = likeliest.max(cause);
                }
                Err(error) if error.code() == Some(ResponseCode::REQUEST_CODE_NOT_SUPPORTED) => {
                    details.push(format!("{address}: not a name server"));
                }
                answer => return answer,
            }
            self.name_servers.rotate_left(1);
        }
        Err(Error::NoNameServer(details.join("; "), likeliest))
    }

    /// The JSON body of a successful response.
    pub(super) fn fetch<T: DeserializeOwned>(
        &mut self,
        address: &str,
        request: &Request,
    ) -> Result<T> {
        let body = self.call(address, request)?.json_body();
        body.map_err(|error| Error::malformed(address, error))
    }

    /// A successful response.
    pub(super) fn call(&mut self, address: &str, request: &Request) -> Result<Frame> {
        let response = self.exchange(address, |envelope, out| request.encode(envelope, out))?;
        let response = response.success();
        response.map_err(|refusal| Error::refused(address, refusal))
    }

    /// A response, whatever its code.
    pub(super) fn exchange(
        &mut self,
        address: &str,
        write: impl Fn(Envelope, &mut Vec<u8>),
    ) -> Result<Frame> {
        let kept = self.connections.remove(address);
        let was_kept = kept.is_some();
        let mut client = kept.map_or_else(|| self.dialer.connect(address), Ok)?;
        let is_broker = self.name_servers.iter().all(|it| it != address);
        client.set_credentials(self.dialer.credentials.clone().filter(|_| is_broker));
        let opaque = client.send_with(&write);
        match opaque.and_then(|opaque| client.response(opaque)) {
            Ok(response) => {
                if self.connections.len() == CONNECTIONS_MAX {
                    self.connections.clear();
                }
                self.connections.insert(address.into(), client);
                Ok(response)
            }
            Err(blocking::Error::Closed) if was_kept => self.exchange(address, write),
            Err(error) => Err(Error::unreachable(address, error)),
        }
    }
}
