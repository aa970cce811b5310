//! The silent loss of a control-plane node, as a worker's kubelet and three kinds of client see it.

use std::time::{Duration, Instant};

use super::cluster::SETTLING;
use super::parallel::ParallelRequests;
use super::readings::Readings;
use crate::client::Client;
use crate::host::Host;
use crate::wait::until;
use crate::writer::Writer;

/// This is longer than a kubelet takes to give up on a silent connection.
const SILENCE: Duration = Duration::from_secs(60);

pub(super) struct Cluster<'a> {
    pub by: &'static str,
    pub masters: [&'a Host<'a>; 3],
    pub worker: &'a Host<'a>,
    pub pki: &'a str,
    pub kubeconfig: String,
    /// Where the worker reaches the API servers.
    pub balancer: &'a str,
}

impl Cluster<'_> {
    /// Measures the worst case for both tools: the lost node carries the kubelet's connection, and a client's.
    /// `kubelets_master` lists the addresses to which the kubelet is connected.
    pub fn lose_nodes(&self, readings: &mut Readings, kubelets_master: impl Fn() -> String) {
        for role in ["follower", "leader"] {
            let addresses = kubelets_master();
            let connections = |master: &&Host<'_>| addresses.matches(&format!("{}:6443", master.address)).count();
            let victim = self.masters.into_iter().max_by_key(connections).unwrap();
            let other = self.masters.into_iter().find(|master| master.name != victim.name).unwrap();
            self.make_leader(if role == "leader" { victim } else { other });
            self.lose(readings, &format!("Silent loss of etcd's {role}"), victim, other);
            victim.set_cut_off(false);
            until("the lost node is back", || self.direct_client(victim).get("/readyz"));
            std::thread::sleep(SETTLING);
        }
    }

    fn direct_client(&self, master: &Host<'_>) -> Client {
        Client::new(master, &self.kubeconfig, &format!("{}:6443", master.address))
    }

    fn make_leader(&self, leader: &Host<'_>) {
        let pki = self.pki;
        let etcdctl = format!(
            "etcdctl --endpoints {}:2379 --cacert {pki}/etcd/ca.crt --cert {pki}/etcd/server.crt \
             --key {pki}/etcd/server.key",
            leader.address
        );
        let all = self.masters.map(|master| format!("--endpoints {}:2379", master.address)).join(" ");
        leader.sh(&format!("{etcdctl} {all} move-leader $({etcdctl} endpoint status | cut -d, -f2)")).ok();
    }

    fn lose(&self, readings: &mut Readings, subject: &str, victim: &Host<'_>, other: &Host<'_>) {
        let http1 = || Client::new(self.worker, &self.kubeconfig, self.balancer);
        let http2 = || Client::over_http2(self.worker, &self.kubeconfig, self.balancer);
        // The balancer is round robin, so three clients with one connection each reach three different API servers.
        let sequential = [(); 3].map(|()| Writer::start(http1()));
        let multiplexed = [(); 3].map(|()| ParallelRequests::start(http2()));
        let pooled = ParallelRequests::start(http1());
        let pause = self.cut_off_after_a_renewal(victim, other);

        let mut note = |what: &str, time: Duration| {
            readings.note(&format!("{subject}: {what} (s)"), self.by, time.as_secs_f64());
        };
        note("lease pause", pause);
        note("gap, parallel over HTTP/1.1", pooled.longest_gap());
        note("gap, parallel over HTTP/2", multiplexed.map(ParallelRequests::longest_gap).into_iter().max().unwrap());
        note("gap, one at a time", sequential.map(|writer| writer.finish().longest_gap).into_iter().max().unwrap());
    }

    /// Returns the longest pause between the following renewals of the worker's Lease. The cut comes just after a
    /// renewal, so that both tools wait for a whole period first.
    fn cut_off_after_a_renewal(&self, victim: &Host<'_>, other: &Host<'_>) -> Duration {
        let observer = self.direct_client(other);
        let renewal = || {
            let lease = observer.get("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/w1").ok()?;
            Some(lease["spec"]["renewTime"].clone())
        };
        let began = Instant::now();
        let mut last = (renewal(), began);
        let mut pause = Duration::ZERO;
        let mut renewals = 0;
        while renewals < 3 && began.elapsed() < 2 * SILENCE {
            std::thread::sleep(Duration::from_millis(200));
            if let Some(now) = renewal().filter(|now| Some(now) != last.0.as_ref()) {
                if renewals == 0 {
                    victim.set_cut_off(true);
                } else {
                    pause = pause.max(last.1.elapsed());
                }
                last = (Some(now), Instant::now());
                renewals += 1;
            }
        }
        pause.max(last.1.elapsed())
    }
}
