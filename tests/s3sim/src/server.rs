//! Serves a [`SimulatedS3`] on a loopback port, with one thread per connection.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, thread};

use crate::connection::Connection;
use crate::control::handle_control_request;
use crate::network::Direction;
use crate::simulator::{OutgoingResponse, SimulatedS3};

/// A simulator that listens on 127.0.0.1. It stops accepting connections when it is dropped.
pub struct MockServer {
    s3: Arc<SimulatedS3>,
    address: SocketAddr,
    is_closed: Arc<AtomicBool>,
}

impl MockServer {
    /// Starts a server that stores every body and logs every request.
    pub fn start() -> io::Result<Self> {
        Self::start_listener(SimulatedS3::default())
    }

    /// Starts a server that has no request log, discards large outputs, and is controlled through `/_sim/`.
    pub fn start_for_benchmarks() -> io::Result<Self> {
        Self::start_listener(SimulatedS3::new_for_benchmarks())
    }

    fn start_listener(s3: SimulatedS3) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let server = Self { s3: Arc::new(s3), address: listener.local_addr()?, is_closed: Arc::default() };
        let s3 = Arc::clone(&server.s3);
        let is_closed = Arc::clone(&server.is_closed);
        thread::spawn(move || {
            for socket in listener.incoming().take_while(|_| !is_closed.load(Ordering::SeqCst)).flatten() {
                let s3 = Arc::clone(&s3);
                thread::spawn(move || serve_connection(&s3, socket));
            }
        });
        Ok(server)
    }

    /// Waits until every connection is closed, so that all requests that a killed client sent have been executed.
    pub fn wait_for_disconnects(&self) {
        // Connections are accepted in order, so when the probe is closed, every earlier connection has its thread.
        if let Ok(mut probe) = TcpStream::connect(self.address) {
            let _ = probe.shutdown(Shutdown::Write).and_then(|()| io::copy(&mut probe, &mut io::sink()));
        }
        // Each connection has one reference. The other two belong to `self` and to the listener thread.
        while Arc::strong_count(&self.s3) > 2 {
            thread::sleep(Duration::from_millis(2));
        }
    }

    /// Returns the URL `http://127.0.0.1:PORT`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }
}

impl Deref for MockServer {
    type Target = SimulatedS3;

    fn deref(&self) -> &SimulatedS3 {
        &self.s3
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        self.clear_faults();
        self.is_closed.store(true, Ordering::SeqCst);
        // Unblocks the listener thread, which then reads `is_closed`.
        let _ = TcpStream::connect(self.address);
    }
}

fn serve_connection(s3: &SimulatedS3, socket: TcpStream) -> io::Result<()> {
    let mut connection = Connection::new(socket)?;
    while let Some(mut request) = connection.read_request_head()? {
        if s3.is_benchmark && request.bucket == "_sim" {
            connection.write_response(&request, handle_control_request(s3, &request), None, |_| ())?;
            continue;
        }
        let mut upload = s3.network.start_transfer(Direction::Upload);
        connection.read_request_body(&mut request, s3.is_benchmark, |len| upload.throttle_bytes(len))?;
        let Some(OutgoingResponse { response, max_body_len }) = s3.process_request(&request) else { break };
        let mut download = s3.network.start_transfer(Direction::Download);
        connection.write_response(&request, response, max_body_len, |len| download.throttle_bytes(len))?;
    }
    Ok(())
}
