//! Where a server listens and what it advertises: the addresses that follow from other keys.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use clap::ValueEnum;

use super::error::{Note, Notes};
use super::kinds::{Form, Kind, choice, is_wildcard};
use super::table::Table;
use super::{BrokerConfig, NamesrvConfig, host};

const EXPORTER_HOST: &str = "metricsPromExporterHost";
pub(super) const GRPC_PORT_KEY: &str = "grpcServerPort";
/// Where gRPC is on and that key is not set.
pub(super) const GRPC_PORT: u16 = 8081;

/// `metricsExporterType`, in the order of the numbers that RocketMQ also takes for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Exporter {
    Disable,
    OtlpGrpc,
    Prom,
    Log,
}

pub(super) const EXPORTER: Form<Option<Exporter>> = Form {
    parse: |text| match text.parse::<usize>() {
        Ok(number) => Exporter::value_variants().get(number).copied().map(Some),
        Err(_) if text.is_empty() => Some(None),
        Err(_) => choice().parse(text).map(Some),
    },
    render: |exporter| exporter.map_or_else(String::new, |it| choice().render(&it)),
    allowed: "DISABLE, OTLP_GRPC, PROM or LOG",
};

impl BrokerConfig {
    pub fn grpc_port_is_configured(&self) -> bool {
        self.is_configured(GRPC_PORT_KEY)
    }
}

pub(super) fn complete_namesrv(config: &mut NamesrvConfig, notes: &mut Vec<Note>) {
    let hosts = (config.metrics_prom_exporter_host, config.bind_address);
    config.metrics_prom_exporter_host =
        http_host(config, config.metrics_exporter_type, hosts, notes);
}

pub(super) fn complete_broker(config: &mut BrokerConfig, notes: &mut Vec<Note>) {
    let hosts = (config.metrics_prom_exporter_host, config.bind_address);
    config.metrics_prom_exporter_host =
        http_host(config, config.metrics_exporter_type, hosts, notes);
    if !config.is_configured("brokerIP1") && !config.bind_address.is_unspecified() {
        config.broker_ip1 = config.bind_address.to_string();
    }
    for (key, advertised) in [
        ("brokerIP1", &mut config.broker_ip1),
        ("brokerIP2", &mut config.broker_ip2),
    ] {
        if is_wildcard(advertised) {
            notes.warn(format!(
                "{key}={advertised} leads whoever dials it to their own machine, so 127.0.0.1 is advertised; \
                 set an address that other machines can reach"
            ));
            *advertised = Ipv4Addr::LOCALHOST.to_string();
        }
    }
    if !config.is_configured("brokerIP2") {
        config.broker_ip2 = config.broker_ip1.clone();
    }

    let advertised = &config.broker_ip1;
    config.store_ip = host::resolve(advertised).unwrap_or_else(|| {
        let own = host::reachable_ip();
        notes.warn(format!(
            "brokerIP1 {advertised} does not resolve on this machine, so message ids name {own}"
        ));
        own
    });
    // RocketMQ writes 0.0.0.0 into its file by itself, and Java takes that to mean both families.
    let is_ipv6 = |host: &String| host.contains(':');
    if config.bind_address == Ipv4Addr::UNSPECIFIED
        && config.is_configured("bindAddress")
        && (is_ipv6(advertised) || is_ipv6(&config.broker_ip2))
    {
        config.bind_address = host::every_address();
    }
    let (bound, told) = (config.bind_address, config.store_ip);
    if (bound.is_loopback() && !told.is_loopback()) || (bound.is_ipv4() && is_ipv6(advertised)) {
        notes.warn(format!(
            "clients are told to dial {advertised}, but the broker listens only on {bound}; \
             set bindAddress={} to accept them",
            if told.is_ipv6() { "::" } else { "0.0.0.0" }
        ));
    }
}

/// Where the HTTP port listens, given the values of its own key and of `bindAddress`.
fn http_host(
    config: &impl Table,
    exporter: Option<Exporter>,
    (own, bound): (IpAddr, IpAddr),
    notes: &mut Vec<Note>,
) -> IpAddr {
    let is_own = config.is_configured(EXPORTER_HOST);
    let wanted = match !is_own && config.is_configured("bindAddress") {
        true => bound,
        false => own,
    };
    let stays_on_loopback = match exporter {
        None => false,
        Some(Exporter::Prom) => {
            if wanted.is_loopback() && !is_own && !bound.is_loopback() {
                notes.warn(format!(
                    "metricsExporterType is PROM, but only this machine can read the metrics; \
                     set {EXPORTER_HOST} to the address that Prometheus dials"
                ));
            }
            false
        }
        Some(Exporter::Disable) => {
            if is_own && !own.is_loopback() {
                notes.warn(format!(
                    "metricsExporterType=DISABLE keeps the HTTP port on loopback, and not on {own}; \
                     set it to PROM, or remove {EXPORTER_HOST}"
                ));
            }
            true
        }
        Some(pushing @ (Exporter::OtlpGrpc | Exporter::Log)) => {
            notes.warn(format!(
                "metricsExporterType is {}, but Corestage sends its metrics nowhere; \
                 set it to PROM, and read /metrics on the HTTP port",
                choice().render(&pushing)
            ));
            !is_own
        }
    };
    match stays_on_loopback && !wanted.is_loopback() {
        true => Ipv4Addr::LOCALHOST.into(),
        false => wanted,
    }
}

/// The address by which a process reaches its own listener. Either wildcard takes IPv4, which
/// works even where IPv6 is switched off on loopback.
pub fn dialable(listener: SocketAddr) -> SocketAddr {
    match listener.ip().is_unspecified() {
        true => (Ipv4Addr::LOCALHOST, listener.port()).into(),
        false => listener,
    }
}
