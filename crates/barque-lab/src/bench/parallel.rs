//! A client that sends each request on time, whether or not the one before it has been answered.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::client::Client;

const MAPS: &str = "/api/v1/namespaces/default/configmaps";
const INTERVAL: Duration = Duration::from_millis(100);
const MOST_REQUESTS: usize = 3000;

pub(super) struct ParallelRequests {
    stop: Arc<AtomicBool>,
    /// Returns when each write was acknowledged, in order.
    thread: JoinHandle<Vec<Instant>>,
}

impl ParallelRequests {
    /// Returns once the client has a connection.
    pub fn start(client: Client) -> Self {
        client.get("/api").unwrap();
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        Self { stop, thread: std::thread::spawn(move || send(&client, &stopped)) }
    }

    /// Stops, and returns the longest time in which no write succeeded.
    pub fn longest_gap(self) -> Duration {
        self.stop.store(true, Ordering::Relaxed);
        let stopped = Instant::now();
        let mut times = self.thread.join().unwrap();
        times.push(stopped);
        times.windows(2).map(|pair| pair[1].saturating_duration_since(pair[0])).max().unwrap()
    }
}

fn send(client: &Client, stop: &AtomicBool) -> Vec<Instant> {
    let successes = Mutex::new(vec![Instant::now()]);
    std::thread::scope(|scope| {
        for _ in (0..MOST_REQUESTS).take_while(|_| !stop.load(Ordering::Relaxed)) {
            scope.spawn(|| {
                if client.post(MAPS, &json!({"metadata": {"generateName": "parallel-"}})).is_ok() {
                    successes.lock().unwrap().push(Instant::now());
                }
            });
            std::thread::sleep(INTERVAL);
        }
    });
    successes.into_inner().unwrap()
}
