//! A TCP relay on loopback, which can hold replies back or lead new connections elsewhere.
#![allow(dead_code, reason = "each binary that includes this uses a part")]

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

/// It ends with its runtime.
#[derive(Clone)]
pub(crate) struct Relay {
    pub(crate) port: u16,
    /// The server's port, and how late its replies are.
    route: Arc<Mutex<(u16, Duration)>>,
}

impl Relay {
    pub(crate) async fn to(server: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            route: Arc::new(Mutex::new((server, Duration::ZERO))),
        };
        let running = relay.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(running.clone().serve(client));
            }
        });
        relay
    }

    pub(crate) fn redirect(&self, server: u16) {
        self.route.lock().unwrap().0 = server;
    }

    pub(crate) fn delay(&self, delay: Duration) {
        self.route.lock().unwrap().1 = delay;
    }

    async fn serve(self, client: TcpStream) -> io::Result<()> {
        let port = self.route.lock().unwrap().0;
        let server = TcpStream::connect(("127.0.0.1", port)).await?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let (mut from_client, mut to_client) = client.into_split();
        let (mut from_server, mut to_server) = server.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });

        let (replies, mut delayed) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut buffer = vec![0; 16 << 10];
            while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
                let due = Instant::now() + self.route.lock().unwrap().1;
                let _ = replies.send((due, buffer[..length].to_vec()));
            }
        });
        while let Some((due, reply)) = delayed.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            to_client.write_all(&reply).await?;
        }
        Ok(())
    }
}
