//! Jobs for a service on another core. The type of the job's argument says which service is meant, so a module
//! reaches only what it can import.

use std::any::{Any, TypeId, type_name};
use std::rc::Rc;

use corestage_shards::runtime::{self, CoreId};
use corestage_shards::signal::completion;
use futures_util::future::join_all;

use super::{CONTROL_CORE, Router};

impl Router {
    /// Makes `service` the one that runs this core's jobs for its type, and gives it back.
    pub fn provide<S: Any>(&self, service: S) -> Rc<S> {
        let service = Rc::new(service);
        let mut services = self.services.borrow_mut();
        services.insert(TypeId::of::<S>(), service.clone());
        service
    }

    /// This core's own. Some services exist on the control core alone.
    pub fn service<S: Any>(&self) -> Rc<S> {
        let found = self.services.borrow().get(&TypeId::of::<S>()).cloned();
        let found = found.and_then(|it| it.downcast().ok());
        found.unwrap_or_else(|| panic!("core {} has no {}", self.core(), type_name::<S>()))
    }

    /// Runs `job` on `core`, and wants no answer.
    pub fn post<S: Any>(&self, core: CoreId, job: impl FnOnce(&Rc<S>) + Send + 'static) {
        self.mesh.post(core, |router| job(&router.service()));
    }

    pub fn ask<S, T, J>(&self, core: CoreId, job: J) -> impl Future<Output = T> + use<S, T, J>
    where
        S: Any,
        T: Send + 'static,
        J: FnOnce(&Rc<S>) -> T + Send + 'static,
    {
        self.mesh.ask(core, |router| job(&router.service()))
    }

    /// Like [`ask`](Self::ask), for a job that waits. It runs as a task of its own.
    pub fn call<S, T, F, J>(
        &self,
        core: CoreId,
        job: J,
    ) -> impl Future<Output = T> + use<S, T, F, J>
    where
        S: Any,
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        J: FnOnce(Rc<S>) -> F + Send + 'static,
    {
        self.mesh.call(core, |router| job(router.service()))
    }

    /// Runs `job` on every core at once. The results are in the order of the cores' ids.
    pub fn ask_all<S, T, J>(&self, job: J) -> impl Future<Output = Vec<T>> + use<S, T, J>
    where
        S: Any,
        T: Send + 'static,
        J: FnOnce(&Rc<S>) -> T + Clone + Send + 'static,
    {
        join_all(self.cores().map(|core| self.ask(core, job.clone())))
    }

    /// Like [`ask_all`](Self::ask_all), for a job that waits.
    pub fn call_all<S, T, F, J>(&self, job: J) -> impl Future<Output = Vec<T>> + use<S, T, F, J>
    where
        S: Any,
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        J: FnOnce(Rc<S>) -> F + Clone + Send + 'static,
    {
        join_all(self.cores().map(|core| self.call(core, job.clone())))
    }

    /// Runs `job` on the control core as a background task, so that it takes little from that core's shards.
    pub fn call_control<S, T, F, J>(&self, job: J) -> impl Future<Output = T> + use<S, T, F, J>
    where
        S: Any,
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        J: FnOnce(Rc<S>) -> F + Send + 'static,
    {
        let (done, answer) = completion();
        self.mesh.request(
            CONTROL_CORE,
            |router, reply| {
                let service = router.service();
                runtime::spawn_background(async move { reply.answer(job(service).await) });
            },
            done,
        );
        answer
    }

    /// Like [`call_control`](Self::call_control), for a job that does not wait.
    pub fn ask_control<S, T, J>(&self, job: J) -> impl Future<Output = T> + use<S, T, J>
    where
        S: Any,
        T: Send + 'static,
        J: FnOnce(&S) -> T + Send + 'static,
    {
        self.call_control(|service: Rc<S>| async move { job(&service) })
    }
}
