package interop

import (
	"slices"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"
)

type delivery struct {
	*primitive.MessageExt
	at time.Time
	// A copy, because an orderly consumer raises the count in the same message.
	reconsumed int32
}

// An inbox is what a consumer was given, in order of arrival.
type inbox struct {
	f          *fixture
	lock       sync.Mutex
	deliveries []delivery
}

func (b *inbox) add(message *primitive.MessageExt) {
	b.lock.Lock()
	defer b.lock.Unlock()
	b.deliveries = append(b.deliveries, delivery{message, time.Now(), message.ReconsumeTimes})
}

func (b *inbox) all() []delivery {
	b.lock.Lock()
	defer b.lock.Unlock()
	return slices.Clone(b.deliveries)
}

func (b *inbox) texts() (texts []string) {
	for _, got := range b.all() {
		texts = append(texts, string(got.Body))
	}
	return texts
}

func (b *inbox) of(text string) []delivery {
	return slices.DeleteFunc(b.all(), func(got delivery) bool { return string(got.Body) != text })
}

func (b *inbox) awaitFirst(text string) delivery {
	b.f.Helper()
	b.awaitAll(text)
	return b.of(text)[0]
}

func (b *inbox) awaitAll(expected ...string) {
	b.f.Helper()
	b.f.await("no message to be missing", func() (any, bool) {
		missing := without(expected, b.texts())
		return missing, len(missing) == 0
	})
}

// awaitExactly also requires that nothing else came and nothing came twice.
func (b *inbox) awaitExactly(expected ...string) {
	b.f.Helper()
	b.awaitAll(expected...)
	b.f.equal("the delivered messages", slices.Sorted(slices.Values(expected)), slices.Sorted(slices.Values(b.texts())))
}

// notBefore also looks at the store time, which catches an early message that a slow consumer was late to see.
func (f *fixture) notBefore(got delivery, due time.Time) {
	f.Helper()
	if early := due.UnixMilli() - min(got.at.UnixMilli(), got.StoreTimestamp); early > 0 {
		f.Fatalf("%q came %d ms early", got.Body, early)
	}
}
