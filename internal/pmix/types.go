package pmix

// A kind is one of PMIx's data types, numbered as in pmix_common.h.
type kind uint16

const (
	kindUndefined        kind = 0
	kindBool             kind = 1
	kindByte             kind = 2
	kindString           kind = 3
	kindSize             kind = 4
	kindPID              kind = 5
	kindInt              kind = 6
	kindInt8             kind = 7
	kindInt16            kind = 8
	kindInt32            kind = 9
	kindInt64            kind = 10
	kindUint             kind = 11
	kindUint8            kind = 12
	kindUint16           kind = 13
	kindUint32           kind = 14
	kindUint64           kind = 15
	kindFloat            kind = 16
	kindDouble           kind = 17
	kindTimeval          kind = 18
	kindTime             kind = 19
	kindStatus           kind = 20
	kindValue            kind = 21
	kindProcess          kind = 22
	kindInfo             kind = 24
	kindBytes            kind = 27
	kindPersistence      kind = 30
	kindPointer          kind = 31
	kindScope            kind = 32
	kindRange            kind = 33
	kindDirectives       kind = 35
	kindKind             kind = 36
	kindProcessState     kind = 37
	kindArray            kind = 39
	kindRank             kind = 40
	kindCompressedString kind = 42
	kindVariable         kind = 46
	kindRegex            kind = 49
	kindJobState         kind = 50
	kindCPUSet           kind = 52
	kindLocality         kind = 58
	kindCompressedBytes  kind = 59
	kindNamespace        kind = 60
)

// An integer is how a kind that holds one is laid out.
type integer struct {
	width  int // in bytes
	signed bool
}

var (
	byte8      = integer{1, false}
	unsigned16 = integer{2, false}
	unsigned32 = integer{4, false}
	unsigned64 = integer{8, false}
	signed32   = integer{4, true}
)

var integers = map[kind]integer{
	kindBool: byte8, kindByte: byte8, kindInt8: byte8, kindUint8: byte8, kindPersistence: byte8,
	kindPointer: byte8, kindScope: byte8, kindRange: byte8, kindProcessState: byte8, kindJobState: byte8,
	kindInt16: {2, true}, kindUint16: unsigned16, kindKind: unsigned16, kindLocality: unsigned16,
	kindInt: signed32, kindInt32: signed32, kindStatus: signed32,
	kindUint: unsigned32, kindUint32: unsigned32, kindRank: unsigned32, kindDirectives: unsigned32,
	kindInt64: {8, true}, kindUint64: unsigned64, kindSize: unsigned64, kindTime: unsigned64,
}

// An encoding is one of the ways in which PMIx packs values: a "bfrops" module. They
// differ only in their integers.
type encoding struct {
	variable string // holds the address of a server that speaks it
	name     string
	version  string // of the client library that would ask for it
	varints  bool   // or else integers have their full width, high byte first
}

// encodings has the newest first. A server passes on values from other hosts as it got
// them, so a client must use the newest form of integers that the server has.
var encodings = []encoding{
	{"PMIX_SERVER_URI41", "v41", "4.2.2", true},
	{"PMIX_SERVER_URI4", "v4", "4.0.0", true},
	{"PMIX_SERVER_URI3", "v3", "3.2.3", false},
	{"PMIX_SERVER_URI21", "v21", "2.1.4", false},
}

// describes reports whether integers of a kind come after the kind that they really
// have. That is for those whose width depends on the machine.
func (e encoding) describes(k kind) bool {
	return k == kindPID || !e.varints && (k == kindSize || k == kindInt || k == kindUint)
}
