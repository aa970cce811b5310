//! barque's balancer against HAProxy in TCP mode, in front of the same echo server.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use super::Readings;
use crate::{Lab, haproxy, until};

const LENGTH: Duration = Duration::from_secs(4);
const CONNECTIONS: usize = 16;

fn echo(listener: &TcpListener) {
    for mut stream in listener.incoming().map_while(Result::ok) {
        std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            stream.set_nodelay(true).unwrap();
            while stream.read(&mut buffer).is_ok_and(|count| count > 0 && stream.write_all(&buffer[..count]).is_ok()) {}
        });
    }
}

/// Every exchange's time in microseconds, sorted. Each connection sends `size` bytes and waits for them to return.
fn exchanges(port: u16, size: usize) -> Vec<u128> {
    let one = || {
        let (mut stream, mut buffer, began) =
            (TcpStream::connect(("127.0.0.1", port)).unwrap(), vec![0; size], Instant::now());
        stream.set_nodelay(true).unwrap();
        let exchange = || {
            let sent = Instant::now();
            stream.write_all(&buffer).and_then(|()| stream.read_exact(&mut buffer)).unwrap();
            sent.elapsed().as_micros()
        };
        std::iter::repeat_with(exchange).take_while(|_| began.elapsed() < LENGTH).collect::<Vec<_>>()
    };
    let mut all: Vec<u128> = std::thread::scope(|scope| {
        (0..CONNECTIONS)
            .map(|_| scope.spawn(one))
            .collect::<Vec<_>>()
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    all.sort_unstable();
    all
}

pub(super) fn measure(readings: &mut Readings) {
    let lab = Lab::alone();
    let host = lab.host("m1", 1);
    host.within_network(|| {
        let listener = TcpListener::bind("127.0.0.1:7000").unwrap();
        std::thread::spawn(move || echo(&listener));
    });
    haproxy(&host, "listen echo\n  bind :7001\n  server echo 127.0.0.1:7000");
    host.sh(r#"barque certs generate --cert-dir /tmp/pki; jq -n --rawfile ca /tmp/pki/ca.crt '{format: 1, data: {$ca, servers: ["127.0.0.1:7000"]}}' >/tmp/list
        setsid -f barque proxy --listen 127.0.0.1:7002 --backends /tmp/list &>/dev/null"#).ok();
    until("the balancer listens", || host.sh("ss -Hltn sport = :7002 | grep LISTEN").result());
    for (by, port) in [("HAProxy", 7001), ("barque", 7002)] {
        let (small, large) = host.within_network(|| (exchanges(port, 1 << 10), exchanges(port, 64 << 10)));
        readings.note("Balancer: 1 KiB exchanges (1,000/s)", by, small.len() as f64 / LENGTH.as_secs_f64() / 1000.0);
        readings.note("Balancer: their p99 (ms)", by, small[small.len() * 99 / 100] as f64 / 1000.0);
        readings.note("Balancer: 64 KiB exchanges (MiB/s)", by, large.len() as f64 / 16.0 / LENGTH.as_secs_f64());
    }
}
