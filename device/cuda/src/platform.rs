use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rondel_device::{ClientBuilder, Streams};
use rondel_status::{Result, ensure};
use rondel_sync::Mutex;

use crate::allocator::Card;
use crate::driver::Driver;
use crate::{Gpu, real};

type OpenCard = Box<dyn Fn(usize) -> Result<Arc<dyn Driver>> + Send + Sync>;

/// The cards of this machine, from which logical devices are made. Clones share them.
#[derive(Clone)]
pub struct Platform {
    shared: Arc<Shared>,
    first_card: usize,
    memory_limit: usize,
}

struct Shared {
    /// Each is opened on first use, since that takes memory on it.
    cards: Mutex<Vec<Option<Arc<Card>>>>,
    open: OpenCard,
    identity: Arc<()>,
    devices: AtomicUsize,
}

impl Platform {
    /// Loads the driver. If it is missing, or there is no card, the error says so. Each card's first
    /// device loads an NVRTC that suits it.
    pub fn open() -> Result<Self> {
        let (count, open) = real::open()?;
        Ok(Self::new(count, Box::new(open)))
    }

    pub(crate) fn new(cards: usize, open: OpenCard) -> Self {
        let shared = Shared {
            cards: Mutex::new(vec![None; cards]),
            open,
            identity: Arc::new(()),
            devices: 0.into(),
        };
        Self { shared: Arc::new(shared), first_card: 0, memory_limit: usize::MAX }
    }

    /// The number of cards, which is at least one.
    pub fn cards(&self) -> usize {
        self.shared.cards.lock().len()
    }

    /// The card that [`add_gpus`](Self::add_gpus) starts from.
    #[must_use]
    pub fn starting_at(self, card: usize) -> Self {
        Self { first_card: card % self.cards(), ..self }
    }

    /// The most bytes that each logical device's live tensors may take. Without it, they compete
    /// for their card.
    #[must_use]
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Adds `count` devices of kind `GPU`, dealt to the cards in turn. So more devices than cards
    /// split them. In a [job](ClientBuilder::share), `count` is that of all processes, and those
    /// on one host take its cards in the order of their ranks.
    pub fn add_gpus(&self, client: ClientBuilder, count: usize) -> ClientBuilder {
        // One more than a client takes is enough for it to refuse them.
        let count = count.min(rondel_device::Client::MAX_DEVICES + 1);
        let next = Arc::new(AtomicUsize::new(self.first_card + client.neighbours_devices(count)));
        (0..count).fold(client, |client, _| {
            let platform = self.clone();
            let next = next.clone();
            client.accelerator("GPU", move |name| {
                let card = next.fetch_add(1, Relaxed) % platform.cards();
                Ok(platform.gpu(card, &name.to_string())? as Arc<dyn Streams>)
            })
        })
    }

    /// A logical device on a card, outside any client. Errors call it `name`.
    pub fn gpu(&self, card: usize, name: &str) -> Result<Arc<Gpu>> {
        let mut cards = self.shared.cards.lock();
        ensure!(
            card < cards.len(),
            InvalidArgument,
            "there is no GPU {card}: this machine has {}",
            cards.len()
        );
        let card = match &mut cards[card] {
            Some(card) => card,
            closed => closed.insert(Card::new(card, (self.shared.open)(card)?)),
        };
        let number = self.shared.devices.fetch_add(1, Relaxed);
        Gpu::open(name.into(), card, self.shared.identity.clone(), number, self.memory_limit)
            .map(Arc::new)
    }
}

impl fmt::Debug for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Platform").field("cards", &self.cards()).finish_non_exhaustive()
    }
}
