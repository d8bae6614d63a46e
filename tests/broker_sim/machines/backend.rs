//! The runtime's back end in a simulation. Each call goes to the core whose task makes it.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use corestage_shards::env::{Clock, Env, Io, LocalBoxFuture, Priority, Tasks};
use corestage_shards::runtime::backend::{self, Backend, BackendListener, BackendSocket, CoreMain};
use corestage_shards::runtime::{Cpu, Space};
use corestage_shards::signal::completion;

use super::process::{Core, running_core};
use super::{Network, host, system_calls};
use crate::world::World;

/// While it exists, this thread's runtime, clocks and random numbers are the world's.
pub struct Simulation(());

impl Simulation {
    pub fn begin(world: &Rc<World>) -> Self {
        backend::install(&Simulated);
        world.sorts_wakes.set(true);
        Network::install(Some(world));
        system_calls::set_clocks(Duration::ZERO, host::EPOCH);
        fastrand::seed(world.draw(..));
        Self(())
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        Network::install(None);
        system_calls::leave();
    }
}

struct Simulated;

fn core() -> Core {
    running_core().expect("only a task uses the runtime")
}

impl Backend for Simulated {
    fn usable_cpus(&self) -> Vec<Cpu> {
        (0..core().process().host.cpus).map(Cpu).collect()
    }

    fn start_core(&self, main: CoreMain) {
        core().process().run(async { main().await });
    }

    fn spawn(&self, priority: Priority, task: LocalBoxFuture<'static, ()>) {
        if let Some(core) = running_core() {
            core.spawn(priority, task);
        }
    }

    fn sleep(&self, time: Duration) -> LocalBoxFuture<'static, ()> {
        core().sleep(time)
    }

    fn yield_now(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(futures_lite::future::yield_now())
    }

    fn yield_if_needed(&self) -> LocalBoxFuture<'static, ()> {
        core().yield_if_needed()
    }

    fn blocking(&self, work: Box<dyn FnOnce() + Send>) -> LocalBoxFuture<'static, ()> {
        let (core, (done, finished)) = (core(), completion());
        let world = core.process().host.world.clone();
        let thread = async move {
            let slowness = if world.one_in(40) { 50 } else { 1 };
            let delay = || world.sleep(Duration::from_micros(world.draw(..500 * slowness)));
            delay().await;
            work();
            if world.one_in(3) {
                delay().await;
            }
            done(());
        };
        core.spawn(Priority::Normal, Box::pin(thread));
        Box::pin(finished)
    }

    fn env(&self, directory: &Path) -> io::Result<Env> {
        let core = Rc::new(core());
        Ok(Env {
            disk: Rc::new(core.process().host.disk(directory)?),
            clock: core.clone(),
            tasks: core,
        })
    }

    fn space(&self, _: &Path) -> io::Result<Option<Space>> {
        Ok(Some(core().process().host.space()))
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Arc<dyn BackendListener>> {
        Ok(Network::current().listen(core().process(), address.port()))
    }

    fn connect(
        &self,
        address: SocketAddr,
        timeout: Duration,
    ) -> Io<'static, Arc<dyn BackendSocket>> {
        let process = core().process().clone();
        Box::pin(async move { Network::current().connect(&process, address, timeout).await })
    }
}
